// The commands that mark rows, the undo history, and the keyboard shortcuts.

const LEAK_WARNING = "An evaluation split has this image. Training on it makes the metrics too optimistic.";
const PAST_TENSES = { keep: "Kept", drop: "Dropped", relabel: "Relabelled" };
const CARD_COMMANDS_BY_KEY = {
  k: "keep",
  d: "drop",
  r: "relabel",
  s: "applySuggestion",
  u: "undo",
  enter: "toggleViewer",
  " ": "toggleViewer",
  arrowright: "nextCard",
  arrowleft: "previousCard",
};
const PAGE_COMMANDS_BY_KEY = {
  a: () => viewer.open || markPage(list.view.acceptAction),
  n: () => turnPage(1),
  p: () => turnPage(-1),
  z: () => undoLastMark(),
  "/": () => viewer.open || getElement("search").focus(),
};
const undoHistory = []; // Of {description, marks}, where `marks` restore the previous state.

// Apply each [record, changes] of `items` as one step of the undo history.
function markRecords(items, description) {
  const marks = items.map(([{ row, file }, changes]) => ({ row, file, ...changes }));
  const previousMarks = marks.map(({ row, file, ...changes }) => {
    const state = { action: table.getAction(row), label: table.newLabels[row] };
    return { row, file, ...Object.fromEntries(Object.keys(changes).map((field) => [field, state[field]])) };
  });
  if (JSON.stringify(marks) === JSON.stringify(previousMarks)) return;
  undoHistory.push({ description, marks: previousMarks });
  const leakCount = items.filter(([record, changes]) => record.isLeak && changes.action === "keep").length;
  if (leakCount) showMessage(`${description} This keeps ${formatCount(leakCount, "leak")}. ${LEAK_WARNING}`, "warning");
  else showMessage(description);
  markStore.submitMarks(marks);
}

function undoLastMark() {
  const step = undoHistory.pop();
  if (!step) return;
  showMessage(`Undone: ${step.description}`);
  markStore.submitMarks(step.marks);
}

// Mark the page's findings that are left to review with `action`.
function markPage(action) {
  if (!action) return;
  const records = [...getElement("grid").querySelectorAll(".card:not(.reference)")]
    .map((card) => card.record)
    .filter((record) => needsReview(record.row, list.view.key))
    .filter((record) => action === "drop" || (action === "keep" ? record.isUsable : record.suggestion >= 0));
  const getChanges = ({ row, suggestion }) =>
    action === "relabel" ? table.buildRelabelChanges(row, suggestion) : { action };
  if (!records.length) return showMessage("Nothing on this page is left to review.");
  const description = `${PAST_TENSES[action]} ${formatCount(records.length, "row")}.`;
  markRecords(
    records.map((record) => [record, getChanges(record)]),
    description,
  );
}

// Run `command` on `card`. A key marks the card and advances the focus. A click on an active Keep or Drop removes it.
function runCardCommand(command, card, { isKeyboard }) {
  const { record } = card;
  const { row } = record;
  const markCard = (changes, description) => {
    markRecords([[record, changes]], description);
    return isKeyboard && command !== "undo" ? focusNextSubject(card) : card.focus({ preventScroll: true });
  };
  const setAction = (action) => {
    if (!isKeyboard && table.getAction(row) === action) return markCard({ action: null }, `Unmarked row ${row}.`);
    return markCard({ action }, `${PAST_TENSES[action]} row ${row}.`);
  };
  const setLabel = (classIndex) =>
    markCard(
      table.buildRelabelChanges(row, classIndex),
      `Relabelled row ${row} as ${table.overview.classes[classIndex]}.`,
    );
  const handlers = {
    keep: () => record.isUsable && setAction("keep"),
    drop: () => isMarkable(record) && setAction("drop"),
    undo: () => isMarkable(record) && markCard({ action: null, label: -1 }, `Unmarked row ${row}.`),
    relabel: () => canRelabel(record) && openClassPicker(record, setLabel),
    applySuggestion: () => record.suggestion >= 0 && setLabel(record.suggestion),
    nextCard: () => focusAdjacentCard(card, 1),
    previousCard: () => focusAdjacentCard(card, -1),
    toggleViewer: () => (viewer.open ? viewer.close() : openViewer(card)),
  };
  return handlers[command]();
}

function runKeyCommand(key) {
  if (picker.open) return;
  if (key in PAGE_COMMANDS_BY_KEY) return PAGE_COMMANDS_BY_KEY[key]();
  const card = viewer.open ? viewerCard : document.activeElement.closest(".card");
  if (card) return runCardCommand(CARD_COMMANDS_BY_KEY[key], card, { isKeyboard: true });
  getElement("grid").querySelector(".card")?.focus(); // Show which card the next key will mark.
}

// A command can wait for the next page to load. Later keys wait for it, so that each applies to the intended card.
let pendingCommand = null;

function enqueueCommand(command) {
  const result = pendingCommand ? pendingCommand.then(command) : command();
  if (!(result instanceof Promise)) return;
  const settled = result.catch(reportError).then(() => pendingCommand === settled && (pendingCommand = null));
  pendingCommand = settled;
}

document.addEventListener("click", ({ target }) => {
  const command = target.closest("[data-command]")?.dataset.command;
  const card = target.closest(".card");
  if (command) enqueueCommand(() => runCardCommand(command, card, { isKeyboard: false }));
  else if (target.matches("dialog, dialog .close")) target.closest("dialog").close();
  else if (target.matches(".pager button")) enqueueCommand(() => turnPage(target.matches(".next") ? 1 : -1));
});

document.addEventListener("keydown", (event) => {
  const key = event.key?.toLowerCase();
  const hasModifier = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  const isShortcut = Object.hasOwn(CARD_COMMANDS_BY_KEY, key) || Object.hasOwn(PAGE_COMMANDS_BY_KEY, key);
  const isNativeKey = (key === "enter" || key === " ") && !event.target.closest(".card");
  if (!list || !isShortcut || hasModifier || isNativeKey || event.target.closest("input, select, #picker")) return;
  event.preventDefault();
  enqueueCommand(() => runKeyCommand(key));
});
