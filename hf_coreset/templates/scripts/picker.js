// The class picker. The focus stays in its text field: typing filters, the arrow keys move, and Enter selects.

const MAX_LISTED_CLASSES = 100;
const picker = getElement("picker");

// Open the picker for `record`, and call `onSelect` with the index of the selected class.
function openClassPicker(record, onSelect) {
  const { classes } = table.overview;
  const input = picker.querySelector("input");
  const listbox = picker.querySelector(".classes");
  const currentLabel = table.getLabel(record.row);
  const likelyClasses = [record.suggestion, table.columns.label[record.row]].filter((index) => index >= 0);
  const classIndices = [...new Set([...likelyClasses, ...classes.keys()])].filter((index) => index !== currentLabel);
  classIndices.push(currentLabel);
  let activeIndex = 0;

  const activateOption = (index) => {
    const options = [...listbox.children];
    activeIndex = (index + options.length) % options.length;
    options.forEach((option, other) => option.setAttribute("aria-selected", other === activeIndex));
    options[activeIndex]?.scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-activedescendant", options[activeIndex]?.id ?? "");
  };
  const createOption = (classIndex) => {
    const option = createButton(classes[classIndex], "", () => {
      picker.close();
      onSelect(classIndex);
    });
    return Object.assign(option, { id: `class-${classIndex}`, role: "option", tabIndex: -1 });
  };
  input.oninput = () => {
    const text = input.value.trim().toLowerCase();
    const getName = (index) => classes[index].toLowerCase();
    const getRank = (index) => (getName(index) === text ? 0 : getName(index).startsWith(text) ? 1 : 2);
    const matches = classIndices.filter((index) => getName(index).includes(text));
    matches.sort((left, right) => getRank(left) - getRank(right));
    listbox.replaceChildren(...matches.slice(0, MAX_LISTED_CLASSES).map(createOption));
    activateOption(0);
  };
  input.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "Enter") listbox.children[activeIndex]?.click();
    else if (event.key === "ArrowDown") activateOption(activeIndex + 1);
    else if (event.key === "ArrowUp") activateOption(activeIndex - 1);
    else return;
    event.preventDefault();
  };
  input.value = "";
  picker.showModal();
  input.oninput();
}
