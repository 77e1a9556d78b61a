// The view buttons, the filter controls and the heading of the list. They are always rendered from `query`.

const SEARCH_DELAY_MS = 150;
const ACCEPT_LABELS = { keep: "keep", drop: "drop", relabel: "relabel as suggested" };
const filterForm = getElement("filters");
let searchTimer = null;

function countViewRows(view) {
  if (view.key === "all") return table.overview.rowCount;
  if (!view.includesRow) return table.columns[`view:${view.key}`]?.length;
  let count = 0;
  for (let row = 0; row < table.overview.rowCount; row++) count += view.includesRow(row);
  return count;
}

function renderViewButtons() {
  const navigation = getElement("views");
  const views = listViews();
  if ([...navigation.children].map((button) => button.dataset.view).join() !== views.map((view) => view.key).join()) {
    navigation.replaceChildren(...views.map((view) => createButton("", "", () => selectView(view.key))));
  }
  views.forEach((view, index) => {
    const button = navigation.children[index];
    const isCounted = view.isAvailable !== false && (view.includesRow || view.acceptAction);
    const rowCount = isCounted ? countViewRows(view) : null;
    const parts = [
      createElement("span", "", view.title),
      createElement("b", "", isCounted ? formatNumber(rowCount) : ""),
    ];
    if (view.acceptAction && rowCount) {
      const leftCount = countRowsLeft(view.key);
      parts.push(
        createElement("small", leftCount ? "left" : "done", leftCount ? `${formatNumber(leftCount)} left` : "done"),
      );
    }
    button.dataset.view = view.key;
    button.classList.toggle("zero", rowCount === 0 || view.isAvailable === false);
    button.setAttribute("aria-pressed", view.key === getView(query).key);
    button.replaceChildren(...parts);
  });
}

function selectView(key) {
  const cleared = Object.fromEntries([...FILTER_KEYS, "sort", "order"].map((name) => [name, ""]));
  return updateQuery({ ...cleared, view: key }, { forceFilter: true });
}

function renderFilterControls() {
  const { classes, flags, reasons, scores, hasCoreset } = table.overview;
  const { elements } = filterForm;
  const scoreNames = scores.map((score) => score.name);
  setOptions(elements.class, [["", "Any class"], ...classes.entries()]);
  setOptions(elements.flag, [
    ["", "Any flag"],
    ...flags.map(({ name, label }, code) => [name, code ? label : "no flag"]),
  ]);
  setOptions(elements.reason, [
    ["", "Kept or dropped"],
    ...reasons.map(({ name, label }, code) => [name, code ? `dropped: ${label}` : label]),
  ]);
  setOptions(elements.score, [["", "Any score"], ...scoreNames.map((name) => [name, name])]);
  const sortKeys = [
    ...Object.keys(SORT_KEYS).map((key) => [key, key]),
    ...scoreNames.map((name) => [`score:${name}`, name]),
  ];
  setOptions(elements.sort, [["", "Default order"], ...sortKeys.map(([value, name]) => [value, `Sort by ${name}`])]);
  elements.class.hidden = !classes.length;
  elements.reason.hidden = !hasCoreset;
  elements.min.hidden = elements.max.hidden = !query.score;
  for (const control of filterForm.querySelectorAll("[name]")) {
    const isBeingTyped = control === document.activeElement && searchTimer !== null;
    if (!isBeingTyped && control.value !== (query[control.name] ?? "")) control.value = query[control.name] ?? "";
    control.classList.toggle("active", control.value !== "");
  }
  getElement("clear-filters").hidden = !hasFilters();
}

function hasFilters() {
  return FILTER_KEYS.some((key) => query[key]);
}

function renderListHeading() {
  const { view, rows } = list;
  const totalCount = view.isAvailable === false ? 0 : countViewRows(view);
  const count =
    hasFilters() || rows.length < totalCount
      ? `${formatNumber(rows.length)} of ${formatNumber(totalCount)}`
      : formatNumber(rows.length);
  getElement("list-title").replaceChildren(view.title, " ", createElement("small", "", count));
  const lines = [view.description];
  if (query.region) lines.push("Only the region that is selected on the map is shown.");
  if (!rows.length && view.isAvailable !== false)
    lines.push(hasFilters() ? "No row matches the filters." : "There are none.");
  getElement("list-description").textContent = lines.join(" ");
  const isTruncated = table.columns.listed?.includes(0) && (hasFilters() || rows.length < totalCount);
  getElement("truncation").hidden = !isTruncated;
  const scores = new Set([getSortScore(query), findScore(query.score)].filter(Boolean));
  getElement("score-description").replaceChildren(...[...scores].map(createScoreDescription));

  const actions = rows.length && view.acceptAction ? [...new Set([view.acceptAction, "keep", "drop"])] : [];
  for (const container of document.querySelectorAll(".page-actions")) {
    const buttons = actions.map((action, index) =>
      createButton(index ? `or ${action} all` : `Accept page: ${ACCEPT_LABELS[action]}`, index ? "" : "accept", () =>
        markPage(action),
      ),
    );
    container.replaceChildren(...buttons);
  }
}

function createScoreDescription(score) {
  return createElement("p", "note", createElement("b", "", score.name), `: ${score.description}`);
}

filterForm.addEventListener("input", ({ target }) => {
  const changes = { [target.name]: target.value };
  if (target.name === "score") Object.assign(changes, { min: "", max: "" });
  if (target.name === "search" && !query.search) changes.view = "all"; // A file is looked up among all rows.
  if (target.matches("select")) return updateQuery(changes);
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => {
    searchTimer = null;
    const typedValues = Object.fromEntries(
      [...filterForm.querySelectorAll("input")].map((input) => [input.name, input.value]),
    );
    updateQuery({ ...changes, ...typedValues }, { replaceHistory: Boolean(query[target.name]) });
  }, SEARCH_DELAY_MS);
});
// After a choice with the pointer, keys must mark cards, and not choose another option by its first letter.
document.addEventListener("change", ({ target }) => target.matches("select") && isUsingPointer && target.blur());
let isUsingPointer = true;
document.addEventListener("pointerdown", () => (isUsingPointer = true));
document.addEventListener("keydown", ({ key }) => key === "Tab" && (isUsingPointer = false));
getElement("search").onfocus = () => table && loadPaths();
getElement("search").onkeydown = ({ key }) =>
  key === "Enter" && getElement("grid").querySelector(".card") && getElement("search").blur();
getElement("clear-filters").onclick = () => updateQuery(Object.fromEntries(FILTER_KEYS.map((key) => [key, ""])));
filterForm.onsubmit = (event) => event.preventDefault();
