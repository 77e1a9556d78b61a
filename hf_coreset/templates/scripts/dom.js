// DOM and formatting helpers. Strings from the dataset are inserted only as text nodes.

const getElement = (id) => document.getElementById(id);

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function createButton(text, className, onClick) {
  return Object.assign(createElement("button", className, text), { type: "button", onclick: onClick });
}

function createSwatch(color) {
  const swatch = createElement("i", "swatch");
  swatch.style.background = color;
  return swatch;
}

// Replace the options of `select` with `options`, which are [value, text] pairs, and keep its value.
function setOptions(select, options) {
  const { value } = select;
  const isCurrent = ([optionValue, text], index) =>
    select.options[index].value === String(optionValue) && select.options[index].text === text;
  if (select.length === options.length && options.every(isCurrent)) return; // Replacing them closes an open list.
  select.replaceChildren();
  for (const [optionValue, text] of options) select.add(new Option(text, optionValue));
  select.value = value;
}

const formatNumber = (count) => count.toLocaleString("en");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatScore = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));
