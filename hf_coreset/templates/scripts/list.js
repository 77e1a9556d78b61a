// The paginated list. An entry is one row, or rows with the same image (its subjects) beside their other duplicates.
// Its rows are fixed until the query changes, so that no mark moves a card away from under the pointer.

const ROWS_PER_PAGE = 24;
const GROUPS_PER_PAGE = 12;
const MAX_SUBJECT_COUNT = 4; // Per entry. A larger group continues in the next entry.
const MAX_REFERENCE_COUNT = 2;
const GROUPED_VIEWS = ["copy", "leak", "conflict"];

class RowList {
  constructor(view, rows) {
    this.view = view;
    this.rows = rows;
    this.groups = GROUPED_VIEWS.includes(view.key) ? splitIntoGroups(rows) : null;
    this.entryCount = (this.groups ?? rows).length;
    this.pageSize = this.groups ? GROUPS_PER_PAGE : ROWS_PER_PAGE;
    this.pageCount = Math.max(1, Math.ceil(this.entryCount / this.pageSize));
  }

  getSubjects(entryIndex) {
    return this.groups?.[entryIndex] ?? [this.rows[entryIndex]];
  }

  listEntryIndices(pageIndex) {
    const start = pageIndex * this.pageSize;
    return Array.from({ length: Math.min(this.pageSize, this.entryCount - start) }, (_, offset) => start + offset);
  }

  // Return an element for each of `entryIndices`, whose cards have no images yet.
  async createEntries(entryIndices) {
    const records = await source.loadRecords(entryIndices.flatMap((entryIndex) => this.getSubjects(entryIndex)));
    return entryIndices.map((entryIndex) => {
      const subjects = records.splice(0, this.getSubjects(entryIndex).length);
      const cards = [...subjects, ...(this.groups ? selectReferences(subjects) : [])].map(createCard);
      cards.forEach((card, cardIndex) => Object.assign(card, { entryIndex, cardIndex }));
      for (const card of cards.slice(subjects.length)) card.classList.add("reference");
      if (this.view.key === "copy") cards[subjects.length]?.classList.add("original");
      const entry = createElement("div", "entry", ...cards);
      entry.style.setProperty("--card-count", cards.length);
      const { groupSize } = subjects[0];
      if (this.groups && groupSize > cards.length) {
        entry.append(createElement("p", "note", `This image occurs in ${formatCount(groupSize, "row")}.`));
      }
      return entry;
    });
  }
}

function splitIntoGroups(rows) {
  const groups = [];
  for (const members of Map.groupBy(rows, (row) => table.columns.group[row]).values()) {
    for (let start = 0; start < members.length; start += MAX_SUBJECT_COUNT) {
      groups.push(members.slice(start, start + MAX_SUBJECT_COUNT));
    }
  }
  return groups;
}

function selectReferences(subjects) {
  const getKey = (record) => `${record.split}:${record.row}`;
  const references = new Map(
    subjects.flatMap((subject) => subject.references).map((record) => [getKey(record), record]),
  );
  for (const subject of subjects) references.delete(getKey(subject));
  return [...references.values()].slice(0, MAX_REFERENCE_COUNT);
}

function getPageIndex() {
  return Math.max(0, Math.min((parseInt(query.page) || 1) - 1, list.pageCount - 1));
}

function renderPage(entries) {
  const grid = getElement("grid");
  grid.classList.toggle("groups", Boolean(list.groups));
  grid.replaceChildren(...entries);
  const pageIndex = getPageIndex();
  for (const pager of document.querySelectorAll(".pager")) {
    pager.hidden = list.pageCount === 1;
    pager.querySelector(".page-number").textContent =
      `Page ${formatNumber(pageIndex + 1)} of ${formatNumber(list.pageCount)}`;
    pager.querySelector(".previous").disabled = pageIndex === 0;
    pager.querySelector(".next").disabled = pageIndex === list.pageCount - 1;
  }
  showImages([...grid.querySelectorAll(".card")], "small");
}

// Focus a card, in the viewer if it is open and otherwise on its page. A negative `cardIndex` counts from the end.
async function focusCard(entryIndex, cardIndex = 0) {
  if (entryIndex < 0 || entryIndex >= list.entryCount) return;
  const pageIndex = Math.floor(entryIndex / list.pageSize);
  if (pageIndex !== getPageIndex()) await updateQuery({ page: String(pageIndex + 1) });
  if (viewer.open) return showInViewer(entryIndex, cardIndex);
  const cards = [...getElement("grid").querySelectorAll(".card")].filter((card) => card.entryIndex === entryIndex);
  cards.at(cardIndex)?.focus();
}

async function turnPage(step) {
  const pageIndex = getPageIndex() + step;
  if (pageIndex < 0 || pageIndex >= list.pageCount) return;
  await focusCard(pageIndex * list.pageSize);
  const results = getElement("results");
  if (results.getBoundingClientRect().top < 0) results.scrollIntoView();
}

function focusAdjacentCard(card, step) {
  const cardIndex = card.cardIndex + step;
  const isInEntry = cardIndex >= 0 && cardIndex < card.parentElement.querySelectorAll(".card").length;
  return isInEntry ? focusCard(card.entryIndex, cardIndex) : focusCard(card.entryIndex + step, step > 0 ? 0 : -1);
}

// After a mark, skip references and survivors, so that repeating the key never drops an image's last copy by accident.
function focusNextSubject(card) {
  for (let entryIndex = card.entryIndex; entryIndex < list.entryCount; entryIndex++) {
    const firstIndex = entryIndex === card.entryIndex ? card.cardIndex + 1 : 0;
    const isNext = (row, index) => index >= firstIndex && (table.isDecided(row) || needsReview(row, list.view.key));
    const cardIndex = list.getSubjects(entryIndex).findIndex(isNext);
    if (cardIndex >= 0) return focusCard(entryIndex, cardIndex);
  }
}
