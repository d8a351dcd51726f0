// Requests, links and elements. Text only ever enters the page as text nodes.

/** A problem that the user is told of, as opposed to a fault of the page. */
export class Refusal extends Error {}

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

export function address(route, parameters = {}) {
  return new URL(`api/${route}?${new URLSearchParams(parameters)}`, import.meta.url).href;
}

async function ask(route, parameters) {
  const response = await fetch(address(route, parameters)).catch(() => {
    throw new Refusal("The viewer has stopped. Run `featstore view` again, and open its new address.");
  });
  if (!response.ok) throw new Refusal(await response.text());
  return response;
}

export const json = async (...request) => (await ask(...request)).json();
export const floats = async (...request) => new Float32Array(await (await ask(...request)).arrayBuffer());

/** The address of a slide, or of a location with `set` and `row`. */
export const link = (place) => `#${new URLSearchParams(place)}`;

export const figure = (value, digits = 2) => value.toFixed(Math.min(digits, 12)).replace("-", "−");

export const microns = (length) => (length >= 1000 ? `${+(length / 1000).toFixed(2)} mm` : `${+length.toFixed(1)} µm`);

/** Gives a menu these [value, text] options, and keeps its choice if that is among them. */
export function fill(select, options) {
  const same = JSON.stringify([...select.options].map(({ value, text }) => [value, text]));
  if (same === JSON.stringify(options)) return;
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}
