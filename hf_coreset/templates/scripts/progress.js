// Which findings are left to review.

// Return whether marks on other rows have made `row` the one that represents its image. It then needs no mark, and
// must not be dropped together with the rest of a page.
function isSurvivor(row, viewKey) {
  if (viewKey !== "copy" && viewKey !== "conflict") return false;
  const members = table.getGroupMembers(row);
  if (!members.some((member) => table.isDecided(member))) return false;
  const remaining = members.filter((member) => table.getAction(member) !== "drop");
  if (viewKey === "copy") {
    // The run has promoted it, or a pending mark drops its original.
    const isDuplicate = (member) => table.getFlag(member).name === "copy";
    return !isDuplicate(row) || remaining.every(isDuplicate);
  }
  const labelSets = remaining.map((member) => String(table.getClasses(member))).filter(Boolean);
  return new Set(labelSets).size <= 1;
}

function needsReview(row, viewKey) {
  return !table.isDecided(row) && !isSurvivor(row, viewKey);
}

function countRowsLeft(viewKey) {
  return table.columns[`view:${viewKey}`].reduce((count, row) => count + needsReview(row, viewKey), 0);
}

function areAllCopiesDropped(row) {
  const members = table.getGroupMembers(row);
  return members.length > 1 && members.every((member) => table.getAction(member) === "drop");
}
