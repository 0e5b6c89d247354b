"use strict";
const form = document.getElementById("controls"), grid = document.getElementById("cards"), zoom = document.getElementById("zoom");
const { search, show, metric, step, sort, differences, shown } = form.elements;
const VERDICTS = { right: "✓ right", wrong: "✗ wrong", unmarked: "" };
const cards = [...grid.children].map(element => ({
  element,
  attempts: new Map([...element.querySelectorAll(".attempt")].map(each => [each.dataset.step, each])),
  text: [...element.querySelectorAll(".where, .media, .text")].map(each => each.textContent).join("\n").toLowerCase(),
}));

// The mark and the merit of a card at an evaluation, by the chosen metric or by all.
function judged(card, title) {
  const attempt = card.attempts.get(title);
  if (attempt && !metric.value) return { mark: attempt.dataset.mark, merit: Number(attempt.dataset.rank) };
  const score = [...(attempt?.querySelectorAll(".scores span") ?? [])].find(each => each.dataset.name === metric.value);
  if (!score) return { mark: "unmarked", merit: null };
  return { mark: score.dataset.mark, merit: score.dataset.value * metric.selectedOptions[0].dataset.sign };
}

function update() {
  const wanted = search.value.trim().toLowerCase();
  for (const card of cards) {
    const { mark, merit } = judged(card, step.value), first = judged(card, step.options[0].value).mark;
    const change = { "wrong right": "fixed", "right wrong": "broken" }[`${first} ${mark}`];
    card.element.className = mark;
    card.element.querySelector(".verdict").textContent = VERDICTS[mark];
    card.element.hidden = !["all", mark, change].includes(show.value) || !card.text.includes(wanted);
    card.order = Number(card.element.dataset.order);
    card.key = sort.value === "file" ? 0 : merit === null ? Number.MAX_VALUE : sort.value === "worst" ? merit : -merit;
    for (const [title, attempt] of card.attempts) attempt.open = title === step.value;
  }
  grid.append(...cards.sort((a, b) => a.key - b.key || a.order - b.order).map(card => card.element));
  grid.classList.toggle("comparing", differences.checked);
  shown.value = `${cards.filter(card => !card.element.hidden).length} of ${cards.length} shown`;
}

function enlarge({ target }) {
  if (target.tagName !== "IMG") return;
  zoom.replaceChildren(target.cloneNode());
  zoom.showModal();
}

form.addEventListener("input", update);
form.addEventListener("submit", event => event.preventDefault());
grid.addEventListener("click", enlarge);
grid.addEventListener("keydown", event => event.key === "Enter" && enlarge(event));
zoom.addEventListener("click", () => zoom.close());
addEventListener("pageshow", update);  // a reload restores the form's values just before
form.hidden = false;
update();
