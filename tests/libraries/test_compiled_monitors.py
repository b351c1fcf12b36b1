"""Steps that a monitor samples take another graph than the rest. Compiling both is slow."""

from watch import test_monitored_gradients as gradients


def test_a_compiled_update_gives_the_gradients_of_sampled_steps():
    gradients.test_gradients_of_sampled_steps_across_a_resume({"compile": True})
