"""Ours for the keywords of other trainers. Errors quote these tables, and docs/moving.md lists them."""

TRAINER = {
    ("output_dir", "resume_from_checkpoint"): "`run=`: the same call on the same folder continues",
    ("train_dataset",): "the third argument of `fit`",
    ("eval_dataset",): "`valid=`",
    ("data_collator",): "`collate=`",
    ("num_train_epochs",): "`epochs=`",
    ("max_steps",): "`steps=`",
    ("per_device_train_batch_size", "per_device_eval_batch_size"): "`batch_size=`, which counts all ranks together",
    ("gradient_accumulation_steps",): "`accumulate=`",
    ("auto_find_batch_size",): '`micro_batch_size="auto"`',
    (
        "learning_rate",
        "weight_decay",
        "optim",
        "optimizers",
    ): "`optimizer=torch.optim.AdamW(model.parameters(), lr=...)`",
    ("lr_scheduler_type",): "`schedule=`, such as `treadle.Cosine()` or `treadle.PerStep(scheduler)`",
    ("warmup_steps", "warmup_ratio"): "`schedule=treadle.Cosine(warmup=...)`, in steps or as a share",
    ("max_grad_norm",): "`clip=`",
    ("bf16", "fp16", "tf32"): '`precision="bf16"`, `"fp16"` or `"tf32"`',
    ("torch_compile",): "`compile=`",
    ("gradient_checkpointing",): "`model.gradient_checkpointing_enable()`",
    ("use_cpu",): '`device="cpu"`',
    ("dataloader_num_workers",): "`workers=`",
    ("dataloader_drop_last",): "`drop_last=`",
    ("logging_steps", "logging_strategy"): "`log=`",
    ("eval_steps", "eval_strategy", "evaluation_strategy"): "`validate=`, in steps or as `treadle.Every(epochs=1)`",
    ("save_steps", "save_strategy"): "`save=`",
    ("save_total_limit",): "`keep=`",
    ("metric_for_best_model", "greater_is_better"): '`best="max:valid/accuracy"`',
    ("load_best_model_at_end",): '`run.load(model, "best")` afterwards',
    ("early_stopping_patience",): "`patience=`",
    ("compute_metrics",): "more keys in the dict that the loss returns, or `score=`",
    ("compute_loss_func",): "the second argument of `fit`",
    ("callbacks",): "`hooks=`",
    ("report_to",): "`sinks=`",
    ("disable_tqdm",): "`quiet=`",
}
LIGHTNING = {
    ("default_root_dir", "ckpt_path"): "`run=`: the same call on the same folder continues",
    ("train_dataloaders",): "the third argument of `fit`",
    ("val_dataloaders",): "`valid=`, or for several `valid=treadle.Sets(city=a, night=b)`",
    ("max_epochs",): "`epochs=`",
    ("max_steps",): "`steps=`",
    ("accumulate_grad_batches",): "`accumulate=`",
    ("gradient_clip_val",): "`clip=`",
    ("val_check_interval", "check_val_every_n_epoch"): "`validate=`, in steps or as `treadle.Every(epochs=1)`",
    ("num_sanity_val_steps",): '`validate=treadle.At(0) | treadle.On("epoch")`',
    ("log_every_n_steps",): "`log=`",
    ("callbacks",): "`hooks=`",
    ("logger",): "`sinks=`",
    ("profiler",): "`profile=True`",
    ("enable_progress_bar",): "`quiet=`",
    ("enable_checkpointing",): "`run=False` to write nothing",
    ("accelerator",): "`device=`",
    ("devices", "strategy", "num_nodes"): "the same script under `torchrun`",
}
PRECISIONS = {
    ("32", "32-true"): '`precision="fp32"`',
    ("bf16-mixed",): '`precision="bf16"`',
    ("16", "16-mixed"): '`precision="fp16"`',
    ("bf16-true", "16-true", "64-true"): "`model.to(dtype)`",
}


def ours(name: str, *tables: dict[tuple[str, ...], str]) -> str | None:
    return next((text for table in tables for names, text in table.items() if name in names), None)
