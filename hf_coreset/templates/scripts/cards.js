// Cards: one image with its metadata and buttons. A card's element has its record in the property `record`.

const MAX_CACHED_IMAGES = 600;
const imageCache = new Map(); // Maps "size:split:row" to a promise of a data URL, or of undefined if it is unreadable.

const isMarkable = (record) => record.split === TRAINING_SPLIT;

function canRelabel(record) {
  const { classes, isMultiLabel } = table.overview;
  return isMarkable(record) && record.isUsable && classes.length > 1 && !isMultiLabel;
}

// The document's click listener passes `command` to `runCardCommand`.
function createCommandButton(text, command, className = "") {
  const button = createButton(text, className);
  button.dataset.command = command;
  button.tabIndex = -1; // The card takes the focus, and keyboard shortcuts replace its buttons.
  return button;
}

// The path is never truncated, because part of a directory's name can be the name of another class.
function createPath(file) {
  return createElement("span", "path", ...file.split(/(?<=\/)/).flatMap((part) => [part, createElement("wbr", "")]));
}

function createCard(record) {
  const thumbnail = createCommandButton("", "toggleViewer", "thumbnail");
  thumbnail.title = "Enlarge";
  const card = createElement("figure", "card", thumbnail, createElement("figcaption", ""));
  Object.assign(card, { record, tabIndex: 0 });
  Object.assign(card.dataset, { split: table.overview.splits[record.split], row: record.row });
  card.append(createElement("span", "badge"));
  if (isMarkable(record)) {
    const buttons = [createCommandButton("Drop", "drop")];
    if (record.isUsable) buttons.unshift(createCommandButton("Keep", "keep"));
    if (canRelabel(record)) buttons.push(createCommandButton("Relabel", "relabel"));
    card.append(createCommandButton("Undo", "undo", "undo"), createElement("div", "buttons", ...buttons));
  }
  updateCard(card);
  return card;
}

function formatClasses(classIndices) {
  return classIndices.map((index) => table.overview.classes[index]).join(", ");
}

// Show the row's current state in `card`.
function updateCard(card) {
  const { record } = card;
  const { row } = record;
  const badge = card.querySelector(".badge");
  const caption = card.querySelector("figcaption");
  if (!isMarkable(record)) {
    badge.textContent = card.dataset.split;
    const label = createElement("b", "label", formatClasses(record.classes));
    return caption.replaceChildren(label, createPath(record.file), createElement("span", "note", `row ${row}`));
  }
  const action = table.getAction(row);
  const states = [action, table.newLabels[row] >= 0 && "relabel"].filter(Boolean);
  card.dataset.mark = states[0] ?? "";
  badge.textContent = states.join(", ");
  card.querySelector(".undo").hidden = !states.length;
  for (const button of card.querySelectorAll(".buttons button")) {
    button.setAttribute("aria-pressed", states.includes(button.dataset.command));
  }
  // Replacing an unchanged caption would cancel a click on it.
  const updatedCaption = createElement("figcaption", "", ...buildCaption(record).filter(Boolean));
  if (updatedCaption.isEqualNode(caption)) return;
  if (card.isConnected) card.style.minHeight = `${card.offsetHeight}px`; // So that the cards below do not move up.
  caption.replaceWith(updatedCaption);
}

function buildCaption(record) {
  const { row, suggestion } = record;
  const { overview, columns } = table;
  const isRelabelled = table.newLabels[row] >= 0;
  const label = createElement("span", "label", createElement("b", "", formatClasses(table.getClasses(row))));
  if (isRelabelled) label.append(" ", createElement("s", "note", overview.classes[columns.label[row]]));
  const reason = overview.reasons[columns.reason[row]];
  const isKept = columns.reason[row] === KEPT_REASON;
  const status = createElement(
    "span",
    "status",
    createSwatch(reason.color),
    isKept ? "kept" : `dropped: ${reason.label}`,
  );
  status.title = reason.description;
  const flag = table.getFlag(row);
  const showsFlag = columns.flag[row] !== 0 && flag.name !== reason.name;
  return [
    label,
    suggestion >= 0 &&
      !isRelabelled &&
      createCommandButton(`→ ${overview.classes[suggestion]}`, "applySuggestion", "suggestion"),
    createPath(record.file),
    createElement(
      "span",
      "note row-index",
      `row ${row}`,
      showsFlag ? createElement("span", "flag", ` · ${flag.label}`) : "",
    ),
    createScoreLine(record),
    overview.hasCoreset && status,
    embeddedData && table.pendingRows.has(row) && createElement("span", "note", "The mark is not applied yet."),
    record.explanation && createElement("span", "explanation note", record.explanation),
    record.explanation && createCommandButton("Similar kept rows", "toggleViewer", "link"),
    createWarning(record),
  ];
}

// Show the score that the list is sorted or filtered by.
function createScoreLine(record) {
  const score = getSortScore(query) ?? findScore(query.score);
  if (!score) return null;
  const value = record.scores[table.overview.scores.indexOf(score)] ?? null;
  return Object.assign(createElement("span", "score", `${score.name} ${formatScore(value)}`), {
    title: score.description,
  });
}

function createWarning({ row, isLeak }) {
  const action = table.getAction(row);
  if (isLeak) return action === "keep" && createElement("span", "warning", LEAK_WARNING);
  return action === "drop" && areAllCopiesDropped(row) && createElement("span", "warning", "Every copy is dropped.");
}

// Return a promise for the image of each of `records`. Missing images are requested together, by split.
function loadImages(records, size) {
  const getKey = (record) => `${size}:${record.split}:${record.row}`;
  const missing = records.filter((record) => !imageCache.has(getKey(record)));
  for (const [split, splitRecords] of Map.groupBy(missing, (record) => record.split)) {
    const request = source.loadImages(
      split,
      splitRecords.map((record) => record.row),
      size,
    );
    for (const record of splitRecords)
      imageCache.set(
        getKey(record),
        request.then((urls) => urls[record.row]),
      );
    request.catch(() => splitRecords.forEach((record) => imageCache.delete(getKey(record))));
  }
  const promises = records.map((record) => imageCache.get(getKey(record)));
  for (const key of [...imageCache.keys()].slice(0, -MAX_CACHED_IMAGES)) imageCache.delete(key);
  return promises;
}

async function showImages(cards, size) {
  const urls = await Promise.all(
    loadImages(
      cards.map((card) => card.record),
      size,
    ),
  );
  cards.forEach((card, index) => {
    const image = urls[index] && Object.assign(new Image(), { src: urls[index], alt: `Row ${card.record.row}` });
    card.querySelector(".thumbnail").replaceChildren(image ?? "No image");
  });
}

// Load the records of all visible cards again, because a rank or a score can change with any revision.
async function reloadCardRecords() {
  const cards = [...document.querySelectorAll(".card")].filter((card) => isMarkable(card.record));
  const records = await source.loadRecords(cards.map((card) => card.record.row));
  cards.forEach((card, index) => {
    card.record = records[index];
    updateCard(card);
  });
}
