// The panel of patches: a slide's highest and lowest, or one location and those like it.

import { address, byId, element, figure, json, link, microns } from "./page.js";

const EXTREMES = 9;
const quiet = (...text) => element("p", { className: "quiet" }, ...text);

function picture(place, scale = place.set) {
  const onerror = ({ target }) => target.replaceWith(element("span", { className: "blank quiet" }, "no picture"));
  return element("img", { alt: "", onerror, src: address("patch", { ...place, scale }) });
}

function patchLink(place, title, ...caption) {
  return element("a", { href: link(place), title }, picture(place), ...caption);
}

export class Inspector {
  #others = element("input", { type: "checkbox", checked: true, id: "others" });

  /** `entries` gives the list's entry for a slide's id. */
  constructor(entries) {
    this.entries = entries;
  }

  showSlide(slide, layer) {
    const key = (name) => element("kbd", {}, name);
    const parts = [
      element("h2", {}, "Patches"),
      quiet("Click the slide to inspect a location."),
    ];
    if (layer) {
      const rows = Uint32Array.from(layer.values.keys()).filter((row) => !Number.isNaN(layer.values[row]));
      rows.sort((a, b) => layer.values[b] - layer.values[a] || a - b);
      const count = Math.min(EXTREMES, Math.ceil(rows.length / 2));
      const ends = { Highest: rows.slice(0, count), Lowest: rows.slice(Math.max(count, rows.length - count)).reverse() };
      for (const [end, own] of Object.entries(ends)) {
        const links = [...own].map((row) =>
          patchLink({ slide: slide.entry.id, set: layer.set, row }, `Row ${row}`, element("b", {}, figure(layer.values[row], layer.digits))));
        const heading = element("h3", {}, `${end} `, element("span", { className: "quiet" }, layer.name));
        if (links.length) parts.push(heading, element("div", { className: "patches", id: end.toLowerCase() }, ...links));
      }
    }
    parts.push(element("h3", {}, "Keys"), quiet(key("J"), " ", key("K"), " next and previous slide, ", key("H"), " heatmap, ", key("F"), " fit, ", key("Esc"), " leave a location"));
    this.#show(parts);
  }

  /** `onSet` is called when the user chooses another feature set. */
  showLocation(slide, place, onSet) {
    const details = element("div");
    const hits = element("div", { id: "similar" });
    const sets = element("select", { id: "set", ariaLabel: "Feature set", onchange: () => onSet(sets.value) },
      ...slide.sets.map(({ name, title }) => new Option(title, name, false, name === place.set)));
    this.#others.onchange = () => this.#fillHits(hits, place);
    this.#show([
      element("div", { className: "bar" },
        element("h2", {}, `Row ${place.row}`),
        element("a", { href: link({ slide: place.slide }) }, "Close")),
      details,
      element("h3", {}, "Most similar"),
      element("div", { className: "bar" },
        element("label", {}, "by ", sets),
        element("label", {}, this.#others, " only other slides")),
      hits,
    ]);
    this.#fillDetails(details, slide, place);
    this.#fillHits(hits, place);
  }

  #show(parts) {
    byId("inspector").replaceChildren(...parts);
    byId("inspector").scrollTop = 0;
  }

  async #fillDetails(details, slide, place) {
    const { center, patches, values } = await json("location", place);
    const figures = (slide.source ? patches : []).map(({ scale, title, side }) =>
      element("figure", {}, picture(place, scale), element("b", {}, title), ` ${microns(side)}`));
    const cells = (scores) => values.filter((own) => own.is_score === scores).map(({ name, value, digits }) =>
      element("span", {}, `${name}: `, element("b", {}, figure(value, digits))));
    details.replaceChildren(
      element("div", { className: "patches", id: "scales" }, ...figures),
      element("p", { className: "values", id: "scores" }, ...cells(true)),
      element("p", { className: "values quiet" }, ...cells(false),
        center && element("span", {}, `x ${Math.round(center[0])}, y ${Math.round(center[1])} px`)),
    );
  }

  async #fillHits(hits, place) {
    const waiting = quiet("Searching…");
    hits.replaceChildren(waiting);
    try {
      const found = await json("similar", { ...place, others: +this.#others.checked });
      const links = found.hits.map(({ slide, row, similarity }) => {
        const label = this.entries(slide)?.label;
        return patchLink(
          { slide, set: place.set, row }, `${slide}, row ${row}`,
          element("p", { className: "clipped" }, slide),
          element("p", { className: "clipped quiet" }, element("b", {}, figure(similarity)), label && ` · ${label}`),
        );
      });
      waiting.replaceWith(links.length ? element("div", { className: "patches" }, ...links) : quiet("There is nothing else to search."));
    } catch (error) {
      waiting.textContent = error.message;
    }
  }
}
