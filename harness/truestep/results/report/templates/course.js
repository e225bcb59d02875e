// Reads out the look that is nearest to the pointer. The picture itself needs no script.

for (const lanes of document.querySelectorAll(".lanes")) {
  const card = lanes.closest(".course"), end = Number(lanes.dataset.steps);
  const [over, cursor, reading] = [".over", ".cursor", ".reading"].map((part) => card.querySelector(part));
  const looks = [...card.querySelectorAll(".looks tbody tr")].map((row) => [row, ...row.dataset.steps.split(" ").map(Number)]);
  reading.hidden = !looks.length;
  const read = ({ clientX }) => {
    const { left, width } = over.getBoundingClientRect(), step = 0.5 + (end * (clientX - left)) / width;
    const distance = ([, first, last]) => Math.max(first - step, step - last, 0);
    const [row, first, last] = looks.reduce((best, look) => (distance(look) < distance(best) ? look : best));
    const [steps, ...cells] = [...row.cells].map((cell) => cell.textContent);
    const said = ["", "failed: ", "warned: ", "judged: "].flatMap((title, index) => (cells[index] ? title + cells[index] : []));
    reading.replaceChildren(make("b", {}, `Step${last > first ? "s" : ""} ${steps}: `), said.join("; "));
    Object.assign(cursor.style, { left: `${(100 * (first - 1)) / end}%`, width: `${(100 * (last - first + 1)) / end}%` });
    cursor.hidden = false;
  };
  if (looks.length) ["pointermove", "pointerdown"].forEach((kind) => lanes.addEventListener(kind, read));
}
