// What both pages are made of. Names are only ever set as text, never as HTML.

export const byId = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en");

// `properties` are the element's own, such as `className` or `onclick`.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Gives the answer's JSON, or throws the server's cause.
export async function request(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer. Is its command still running?");
  });
  const found = await response.json().catch(() => ({ error: `The server failed (${response.status}).` }));
  if (!response.ok) throw new Error(found.error);
  return found;
}

export function showProblem(text = "") {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}
