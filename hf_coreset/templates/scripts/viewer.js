// The viewer: one entry enlarged, with the reason, the scores and the most similar kept rows of its focused card.

const viewer = getElement("viewer");
let viewerCard = null;

async function showInViewer(entryIndex, cardIndex) {
  const container = viewer.querySelector(".enlarged");
  if (viewerCard?.entryIndex !== entryIndex) {
    container.replaceChildren(...(await list.createEntries([entryIndex])));
    showImages([...container.querySelectorAll(".card")], "large");
  }
  viewerCard = [...container.querySelectorAll(".card")].at(cardIndex);
  viewerCard.focus({ preventScroll: true });
  renderDetails();
}

async function openViewer(card) {
  viewerCard = null;
  viewer.querySelector(".enlarged").replaceChildren();
  viewer.querySelector(".details").replaceChildren();
  viewer.showModal();
  await showInViewer(card.entryIndex, card.cardIndex);
}

async function renderDetails() {
  const card = viewerCard;
  const { row, scores, explanation } = card.record;
  const details = viewer.querySelector(".details");
  if (!isMarkable(card.record)) return details.replaceChildren();
  const { overview, columns } = table;
  const reason = overview.reasons[columns.reason[row]];
  const isDropped = columns.reason[row] !== KEPT_REASON;
  const similar = createElement("div", "similar");
  const scoreItems = overview.scores.flatMap((score, index) => [
    createElement("dt", "", score.name, " ", createElement("b", "", formatScore(scores[index] ?? null))),
    createElement("dd", "note", score.description),
  ]);
  details.replaceChildren(
    similar,
    createElement("h3", "", `Scores of row ${row}`),
    createElement("dl", "", ...scoreItems),
  );
  if (!isDropped) return;
  details.prepend(
    createElement("h3", "", `Dropped: ${reason.label}`),
    createElement("p", "", explanation ?? reason.description),
  );
  const records = await source.loadRecords(await source.loadSimilarRows(row));
  if (!records.length) return;
  const urls = await Promise.all(loadImages(records, "small"));
  const scope = columns.listed?.includes(0) ? " in this file" : "";
  similar.append(
    createElement(
      "h3",
      "",
      `The most similar kept rows${table.overview.classes.length ? " of its class" : ""}${scope}`,
    ),
  );
  records.forEach((record, index) => {
    const caption = createElement(
      "figcaption",
      "",
      createElement("b", "", formatClasses(table.getClasses(record.row))),
    );
    caption.append(createElement("span", "note", `row ${record.row}`));
    const image = urls[index] ? Object.assign(new Image(), { src: urls[index], alt: record.file }) : "";
    const figure = Object.assign(createElement("figure", "", image, caption), { title: record.file });
    figure.dataset.row = record.row;
    similar.append(figure);
  });
}

viewer.onclose = () => {
  if (viewer.open || !viewerCard) return; // The close event is asynchronous, so the viewer may have been reopened.
  viewer.querySelector(".enlarged").replaceChildren();
  focusCard(viewerCard.entryIndex, viewerCard.cardIndex);
  viewerCard = null;
};
viewer.addEventListener("focusin", ({ target }) => {
  const card = target.closest(".card");
  if (card && viewerCard && card !== viewerCard) showInViewer(card.entryIndex, card.cardIndex);
});
viewer.querySelector(".previous").onclick = () => viewerCard && focusCard(viewerCard.entryIndex - 1);
viewer.querySelector(".next").onclick = () => viewerCard && focusCard(viewerCard.entryIndex + 1);
