// One revision of the run's columns, indexed by training row, with the page's pending marks applied over them.

const TRAINING_SPLIT = 0; // An index into `overview.splits`.
const KEPT_REASON = 0; // An index into `overview.reasons`.

class Table {
  columns = {};
  columnPromises = new Map();

  static async load() {
    const table = new Table();
    const overview = (table.overview = await source.loadOverview());
    const names = ["label", "newLabel", "action", "flag", "reason", "group"];
    if (overview.isMultiLabel) names.push("classOffsets", "classIndices");
    if (source.isPartial) names.push("listed");
    for (const view of overview.views) if (view.isAvailable && view.acceptAction) names.push(`view:${view.key}`);
    await Promise.all(names.map((name) => table.loadColumn(name)));
    table.applyMarks([]);
    return table;
  }

  loadColumn(name) {
    if (!this.columnPromises.has(name)) {
      this.columnPromises.set(
        name,
        source.loadColumn(name).then((values) => (this.columns[name] = values)),
      );
    }
    return this.columnPromises.get(name);
  }

  applyMarks(marks) {
    this.actions = this.columns.action.slice();
    this.newLabels = this.columns.newLabel.slice();
    this.pendingRows = new Set(marks.map((mark) => mark.row));
    for (const { row, action, label } of marks) {
      if (action !== undefined) this.actions[row] = this.overview.actions.indexOf(action);
      if (label !== undefined) this.newLabels[row] = label;
    }
  }

  getStoredState(row) {
    return [this.overview.actions[this.columns.action[row]], this.columns.newLabel[row]];
  }

  getAction(row) {
    return this.overview.actions[this.actions[row]];
  }

  isDecided(row) {
    return this.actions[row] !== 0 || this.newLabels[row] >= 0;
  }

  getFlag(row) {
    return this.overview.flags[this.columns.flag[row]];
  }

  // Return the row's class, or the rarest of its classes, or -1.
  getLabel(row) {
    return this.newLabels[row] >= 0 ? this.newLabels[row] : this.columns.label[row];
  }

  getClasses(row, newLabel = this.newLabels[row]) {
    const { label, classOffsets, classIndices } = this.columns;
    if (classOffsets) return [...classIndices.subarray(classOffsets[row], classOffsets[row + 1])];
    return [newLabel >= 0 ? newLabel : label[row]].filter((index) => index >= 0);
  }

  hasClass(row, classIndex) {
    return this.overview.isMultiLabel ? this.getClasses(row).includes(classIndex) : this.getLabel(row) === classIndex;
  }

  // As in a decisions file, relabelling undoes a drop, and leaves a keep.
  buildRelabelChanges(row, classIndex, action = this.getAction(row)) {
    const label = classIndex === this.columns.label[row] ? -1 : classIndex;
    return action === "drop" ? { label, action: null } : { label };
  }

  // Return the training rows that have the same image as `row`, including itself.
  getGroupMembers(row) {
    const { group } = this.columns;
    if (!this.membersByGroup) {
      const groupedRows = [];
      for (let other = 0; other < group.length; other++) if (group[other] >= 0) groupedRows.push(other);
      this.membersByGroup = Map.groupBy(groupedRows, (other) => group[other]);
    }
    return this.membersByGroup.get(group[row]) ?? [row];
  }
}
