// Builds elements. Text from the job reaches the page only as text nodes and canvas text, never as markup.
export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

// The page's policy forbids style attributes, but not styles that are set from here.
export function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function button(label, action) {
  const node = element("button", "", label);
  node.addEventListener("click", action);
  return node;
}

export function copyButton(label, text) {
  const node = button(label, () => {
    // navigator.clipboard does not exist on a page that comes over plain HTTP, as from a cluster's login node.
    const field = element("textarea", "unseen", text());
    node.after(field);
    field.select();
    node.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    field.remove();
    node.focus({ preventScroll: true });
    setTimeout(() => { node.textContent = label; }, 1500);
  });
  return node;
}

export function legendEntry(colour, text) {
  return element("span", "key", styled(element("i"), { background: colour }), text);
}

// What stands between two backticks is code.
export function prose(text) {
  return text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? element("code", "", part) : part));
}

// Shows the first `limit` items, and at the end of `footer` a button for the rest.
export function fill(parent, items, limit, make, noun, footer = parent) {
  parent.replaceChildren(...items.slice(0, limit).map(make));
  if (items.length <= limit) return;
  const more = element("p", "more", button(`Show all ${items.length.toLocaleString("en")} ${noun}`, () => {
    more.remove();
    for (const item of items.slice(limit)) parent.append(make(item));
  }));
  footer.append(more);
}
