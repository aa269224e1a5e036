// The matrix's families fold. It and the histogram are each one stop for Tab, inside which the arrow keys move.
function fold(button, folded) {
  button.ariaExpanded = !folded;
  for (const row of [...button.closest("tbody").rows].slice(1)) row.hidden = folded;
}

for (const button of document.querySelectorAll(".fold")) {
  fold(button, "folded" in button.closest("tbody").dataset);
  button.onclick = () => fold(button, button.ariaExpanded === "true");
}

// The buttons that lie in a key's direction from one, nearest first.
function beyond(button, key) {
  const cell = button.closest("td, th"), isVertical = key === "ArrowUp" || key === "ArrowDown";
  const inColumn = (row) => row.cells[cell.cellIndex].querySelector("button");
  const line = cell && isVertical
    ? [...cell.closest("table").rows].map(inColumn)
    : [...(cell ?? button).parentElement.querySelectorAll("button")];
  const shown = line.filter((each) => each?.offsetParent), at = shown.indexOf(button);
  if (key === "Home" || key === "End") return key === "Home" ? shown : shown.reverse();
  return key === "ArrowRight" || key === "ArrowDown" ? shown.slice(at + 1) : shown.slice(0, at).reverse();
}

for (const group of document.querySelectorAll(".matrix, .bars")) {
  let stop = group.querySelector("tbody button") ?? group.querySelector("button");
  for (const button of group.querySelectorAll("button")) button.tabIndex = button === stop ? 0 : -1;
  group.addEventListener("focusin", ({ target }) => {
    stop.tabIndex = -1;
    (stop = target).tabIndex = 0;
  });
  group.addEventListener("keydown", (event) => {
    if (/^(Arrow|Home$|End$)/.test(event.key) && !event.altKey && !event.metaKey) {
      event.preventDefault();
      beyond(event.target, event.key)[0]?.focus();
    }
  });
}
