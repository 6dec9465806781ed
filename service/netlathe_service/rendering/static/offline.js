// The entry point of report.html: it shows the <template> that the URL fragment names.

import { queryAll } from "./dom.js";
import { discardFigures } from "./figures.js";
import { initPage } from "./page.js";

const view = document.getElementById("view");
const images = JSON.parse(document.getElementById("images").textContent);
const overview = view.cloneNode(true);

function showView() {
  const template = queryAll("template").find(({ dataset }) => dataset.view === location.hash);
  discardFigures();
  view.replaceChildren(...(template?.content ?? overview).cloneNode(true).childNodes);
  for (const image of queryAll("[data-image]")) image.src = images[image.dataset.image] ?? "";
  initPage();
}

addEventListener("hashchange", () => {
  showView();
  scrollTo(0, 0);
  document.querySelector("main").focus({ preventScroll: true });
});
showView();
