// The address holds the view, as #PLACE?FILTERS, so that it can be linked to and survives Back.
const CONTROLS = [...document.querySelectorAll(".filters :is(input, select)")];
const cards = [...document.querySelectorAll(".finding")];
let listed = null;

function current() {
  const [place, query] = location.hash.slice(1).split("?");
  return { place, view: Object.fromEntries(new URLSearchParams(query)) };
}

function go(place, view, { replace = false, arrive = true } = {}) {
  const query = new URLSearchParams(Object.entries(view).filter(([, value]) => value)).toString();
  const address = `#${place}${query && "?"}${query}`;
  history[replace || address === location.hash ? "replaceState" : "pushState"](null, "", address);
  render(arrive);
}

function showFindings({ about, harm }) {
  const matches = searchFor(about ?? "");
  for (const card of cards) {
    card.hidden = Boolean((harm && card.dataset.harm !== harm) || (matches && !matches(card.textContent.toLowerCase())));
  }
  const shown = cards.filter((card) => !card.hidden).length;
  if (cards.length) byId("shown").textContent = shown < cards.length ? `${shown} of ${cards.length} shown` : "";
}

// On arriving, the keyboard's focus goes to where the eye does.
function render(arrive) {
  const { place, view } = current(), { about, harm, ...ofCases } = view, target = byId(place);
  for (const control of CONTROLS) {
    if (control.value !== (view[control.id] ?? "")) control.value = view[control.id] ?? "";
  }
  showFindings(view);
  if (listed !== (listed = JSON.stringify(ofCases))) showCases(view);
  if (arrive && target) {
    const isCard = cards.includes(target);
    if (isCard) Object.assign(target, { open: true, hidden: false });
    target.scrollIntoView();
    (isCard ? target.firstElementChild : place === "cases" ? byId("list") : target).focus({ preventScroll: true });
  }
}

function chooseCases(filters, options) {
  const { about, harm } = current().view;
  go("cases", { ...filters, about, harm }, options);
}

function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  // Unlike navigator.clipboard, this also works on a CI server's plain HTTP.
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => { button.textContent = "Copy"; }, 1500);
}

for (const control of CONTROLS) {
  control.addEventListener("input", () => {
    const { place, view } = current(), section = control.closest("section").id;
    const isTypingOn = control.type === "search" && control.id in view && place === section;
    const outdated = section === "cases" ? { page: "", ...(["state", "op"].includes(control.id) && { why: "", near: "" }) } : {};
    go(section, { ...view, ...outdated, [control.id]: control.value }, { replace: isTypingOn, arrive: false });
  });
}
byId("clear").onclick = () => chooseCases({}, { arrive: false });
for (const button of [byId("previous"), byId("next")]) {
  button.onclick = () => go("cases", { ...current().view, page: button.value });
}
document.addEventListener("click", (event) => {
  const button = event.target.closest("button"), link = event.target.closest("a[href^='#']");
  const card = event.target.closest(".finding > summary")?.parentElement;
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(link.hash.slice(1), current().view);
  } else if (card && !card.open) {
    go(card.id, current().view, { replace: true, arrive: false });
  } else if (button?.matches(".copy")) {
    copy(button);
  } else if (button && Object.keys(button.dataset).length) {
    go(button.closest("[id]").id, current().view, { replace: true, arrive: false }); // Back returns here
    chooseCases(button.dataset);
  }
});
history.scrollRestoration = "manual";
addEventListener("popstate", () => render(true));
addEventListener("pageshow", () => render(true));
render(false);
