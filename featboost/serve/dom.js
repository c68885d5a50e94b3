// DOM helpers. Names of files and classes are only ever set as text, so they cannot become markup.

export const getElement = (id) => document.getElementById(id);

export const formatCount = (count) => count.toLocaleString("en");

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// An unchanged text is not set again, so that a screen reader does not repeat it.
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== text) element.textContent = text;
}

// Moves only the nodes that are out of order, so that the page does not jump while results arrive.
export function reconcileChildren(parent, nodes) {
  const expected = new Set(nodes);
  for (const child of [...parent.children]) {
    if (!expected.has(child)) child.remove();
  }
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}
