// A browser cannot pause a GIF, so its frames are played on a canvas over it. Without a decoder, a pause shows the first.
async function pausable(figure) {
  const [image, canvas, button] = ["img", "canvas", "button"].map((tag) => figure.querySelector(tag));
  await image.decode();
  Object.assign(canvas, { width: image.naturalWidth, height: image.naturalHeight });
  const pen = canvas.getContext("2d");
  pen.drawImage(image, 0, 0);
  let isPaused = false;
  let resume = () => {};
  button.addEventListener("click", () => {
    isPaused = !isPaused;
    button.textContent = isPaused ? "Play" : "Pause";
    canvas.hidden = !isPaused && !window.ImageDecoder;
    resume();
  });
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) button.click();
  if (!window.ImageDecoder) return;

  const data = Uint8Array.from(atob(image.src.split(",")[1]), (letter) => letter.charCodeAt(0));
  const decoder = new ImageDecoder({ data, type: "image/gif" });
  await decoder.tracks.ready;
  await decoder.completed;
  canvas.hidden = false;
  for (let frameIndex = 0; ; frameIndex = (frameIndex + 1) % decoder.tracks.selectedTrack.frameCount) {
    const { image: frame } = await decoder.decode({ frameIndex });
    while (isPaused) await new Promise((resolve) => (resume = resolve));
    pen.clearRect(0, 0, canvas.width, canvas.height);
    pen.drawImage(frame, 0, 0);
    await new Promise((resolve) => setTimeout(resolve, frame.duration / 1000 || 100));
    frame.close();
  }
}

document.querySelectorAll("figure:has(canvas)").forEach(pausable);
