// The marks of `report.html`, which stay in localStorage until a newer report shows that they were applied.
//
// Each row has its own storage key, so that no tab overwrites another tab's marks. Browsers hold this format, so the
// key and these fields must not change:
//   file, action, label  The row's path, and its state after the mark. The label -1 is the source's.
//   stored               The [action, label] that the run had.
//   time                 When the mark was made, in milliseconds since the epoch.
//   isDownloaded         Whether a decisions file has it, so that the run may have it too.
//   needsUndo            Whether the decisions file must first undo what the run has.
class BrowserMarkStore {
  entries = new Map(); // By row.
  isStorageAvailable = true;

  constructor(data, onChange) {
    this.createdAt = data.createdAt;
    this.legacyKey = `hf-coreset:${data.runId}`;
    this.keyPrefix = `hf-coreset:${data.runId}:mark:`;
    this.onChange = onChange;
    addEventListener("storage", () => {
      if (!this.table) return;
      this.attachTable(this.table);
      onChange();
    });
  }

  listMarks() {
    return [...this.entries].map(([row, { action, label }]) => ({ row, action, label }));
  }

  attachTable(table) {
    this.table = table;
    this.accessStorage(() => {
      const keys = Object.keys(localStorage).filter((key) => key.startsWith(this.keyPrefix));
      const readEntry = (key) => [Number(key.slice(this.keyPrefix.length)), JSON.parse(localStorage.getItem(key))];
      this.entries = new Map(keys.map(readEntry).filter(([, entry]) => entry));
      this.importLegacyMarks();
    });
    for (const [row, entry] of this.entries) {
      // Only a report that is newer than a mark can tell that it was applied or overridden.
      const stored = String(table.getStoredState(row));
      const isObsolete = stored !== String(entry.stored) || stored === String([entry.action, entry.label]);
      if (entry.time < this.createdAt && isObsolete) this.writeEntry(row, null);
    }
  }

  // Each of `marks` is {row, file}, with a new `action`, a new `label`, or both.
  submitMarks(marks) {
    for (const mark of marks) this.mergeMark(mark);
    this.onChange();
  }

  mergeMark({ row, ...changes }) {
    const previous = this.entries.get(row);
    const stored = previous?.stored ?? this.table.getStoredState(row);
    const entry = { action: stored[0], label: stored[1], ...previous, ...changes, stored };
    const clearsStoredValue = (stored[0] && !entry.action) || (stored[1] >= 0 && entry.label < 0);
    entry.needsUndo = Boolean(entry.isDownloaded || clearsStoredValue);
    entry.time = Math.max(Date.now(), this.createdAt);
    const isRedundant = !entry.isDownloaded && String(stored) === String([entry.action, entry.label]);
    this.writeEntry(row, isRedundant ? null : entry);
  }

  recordDownload() {
    for (const [row, entry] of this.entries) this.writeEntry(row, { ...entry, isDownloaded: true });
  }

  clearMarks() {
    for (const row of this.entries.keys()) this.writeEntry(row, null);
    this.onChange();
  }

  // Reports of earlier releases keep all marks under one key, as {row, file, action, label, stored}.
  importLegacyMarks() {
    const { classes } = this.table.overview;
    for (const { row, file, action, label, stored } of Object.values(
      JSON.parse(localStorage[this.legacyKey] ?? "{}"),
    )) {
      const [storedAction, storedLabel] = this.table.getStoredState(row);
      const names = this.table.getClasses(row, storedLabel).map((index) => classes[index]);
      const [markedAction, markedNames] = JSON.parse(stored);
      if (markedAction !== storedAction || (names.length && String(names) !== String(markedNames))) continue;
      let changes = { action };
      if (action === "undo") changes = { action: null, label: -1 };
      if (action === "relabel") changes = this.table.buildRelabelChanges(row, classes.indexOf(label), storedAction);
      this.mergeMark({ row, file, ...changes });
    }
    if (this.isStorageAvailable) localStorage.removeItem(this.legacyKey);
  }

  writeEntry(row, entry) {
    if (entry) this.entries.set(row, entry);
    else this.entries.delete(row);
    const key = this.keyPrefix + row;
    this.accessStorage(() => (entry ? localStorage.setItem(key, JSON.stringify(entry)) : localStorage.removeItem(key)));
  }

  accessStorage(access) {
    try {
      access();
    } catch {
      this.isStorageAvailable = false; // It is disabled or full.
    }
  }
}
