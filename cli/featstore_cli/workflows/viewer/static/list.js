// The list of slides, with its filters.

import { address, byId, element, fill, link } from "./page.js";

const PAGE = 150;
const MOST_CLASSES = 30; // more labels than this are measurements
const natural = new Intl.Collator("en", { numeric: true }).compare;
const descending = (field, sign = 1) => (a, b) =>
  (b[field] != null) - (a[field] != null) || sign * (b[field] - a[field]) || 0;
const ORDERS = { name: () => 0, high: descending("score"), low: descending("score", -1), error: descending("error") };

export class SlideList {
  entries = new Map();
  shown = [];
  #rows = new Map();
  #limit = PAGE;
  #current;

  constructor() {
    for (const control of [byId("find"), byId("filters")]) {
      control.addEventListener("input", () => {
        this.#limit = PAGE;
        this.#draw();
        byId("slides").scrollTop = 0;
      });
    }
  }

  update(cohort) {
    const slides = cohort.slides.sort((a, b) => natural(a.id, b.id));
    this.entries = new Map(slides.map((entry) => [entry.id, entry]));
    const menu = (id, all, values, first = []) => {
      const options = [...new Set(values.filter(Boolean))].sort(natural).map((value) => [`=${value}`, value]);
      fill(byId(id), [["", all], ...first, ...options]);
      byId(id).hidden = !options.length || (id === "label" && options.length > MOST_CLASSES);
    };
    const any = (field) => slides.some((entry) => entry[field] != null);
    menu("label", "All labels", slides.map((entry) => entry.label));
    menu("site", "All sites", slides.map((entry) => entry.site));
    const errors = any("wrong") ? [["wrong", "Wrong calls"], ["right", "Correct calls"]] : [];
    menu("call", "All calls", slides.map((entry) => entry.call), errors);
    const flags = slides.flatMap((entry) => Object.keys(entry.flags));
    menu("flag", "Any quality", flags, [["some", "Flagged"], ["none", "Not flagged"]]);
    fill(byId("order"), [
      ["name", "By name"], ["high", "Highest score"], ["low", "Lowest score"],
      ...(any("error") ? [["error", "Largest error"]] : []),
    ]);
    byId("order").hidden = byId("range").hidden = !cohort.score;
    byId("store").textContent = cohort.name;
    byId("score-title").textContent = cohort.score ?? "";
    byId("status").textContent = [cohort.status && `${cohort.status}…`, ...cohort.problems].filter(Boolean).join(" ");
    this.#draw();
  }

  select(id) {
    this.#current = id;
    this.#limit = Math.max(this.#limit, this.shown.findIndex((entry) => entry.id === id) + 1);
    this.#draw();
    this.#rows.get(id)?.scrollIntoView({ block: "nearest" });
  }

  /** The id of the slide that is `step` places further down. */
  neighbour(step) {
    return this.shown[this.shown.findIndex((entry) => entry.id === this.#current) + step]?.id;
  }

  #passes() {
    const [find, label, site, call, flag] = ["find", "label", "site", "call", "flag"].map((id) => byId(id).value);
    const [least, most] = [byId("least").valueAsNumber, byId("most").valueAsNumber];
    return (entry) => {
      const flags = Object.keys(entry.flags);
      const calls = [`=${entry.call}`, { true: "wrong", false: "right" }[entry.wrong]];
      return (
        `${entry.id} ${entry.patient ?? ""}`.toLowerCase().includes(find.trim().toLowerCase()) &&
        ["", `=${entry.label}`].includes(label) &&
        ["", `=${entry.site}`].includes(site) &&
        ["", ...calls].includes(call) &&
        ["", flags.length ? "some" : "none", ...flags.map((name) => `=${name}`)].includes(flag) &&
        (Number.isNaN(least) || entry.score >= least) &&
        (Number.isNaN(most) || entry.score <= most)
      );
    };
  }

  #draw() {
    this.shown = [...this.entries.values()].filter(this.#passes()).sort(ORDERS[byId("order").value] ?? ORDERS.name);
    const [shown, all] = [this.shown.length, this.entries.size].map((count) => count.toLocaleString("en"));
    byId("count").textContent = `${shown === all ? "" : `${shown} of `}${all} slide${all === "1" ? "" : "s"}`;
    const rows = this.shown.slice(0, this.#limit).map((entry) => this.#row(entry));
    if (this.shown.length > this.#limit) {
      const onclick = () => ((this.#limit += PAGE), this.#draw());
      rows.push(element("button", { className: "plain", onclick }, "Show more"));
    }
    // Rows that are in place stay there, so that an update does not swallow a click.
    const list = byId("slides");
    rows.forEach((row, at) => row === list.children[at] || list.insertBefore(row, list.children[at] ?? null));
    while (list.children.length > rows.length) list.lastChild.remove();
  }

  #row(entry) {
    if (!this.#rows.has(entry.id)) {
      const src = address("overview", { slide: entry.id, side: 96 });
      const picture = entry.thumbnail && element("img", { loading: "lazy", alt: "", src });
      const properties = { className: "slide", href: link({ slide: entry.id }), title: entry.id };
      this.#rows.set(entry.id, element("a", properties, picture, element("div"), element("b")));
    }
    const row = this.#rows.get(entry.id);
    row.ariaCurrent = entry.id === this.#current ? "true" : null;
    if (row.drawn !== JSON.stringify(entry)) {
      row.drawn = JSON.stringify(entry);
      row.querySelector("div").replaceChildren(
        element("p", { className: "clipped" }, entry.id),
        element("p", { className: "quiet clipped" }, [entry.label, entry.site].filter(Boolean).join(" · ")),
        element(
          "p", {},
          entry.wrong && element("span", { className: "flag wrong" }, "wrong call"),
          ...Object.keys(entry.flags).map((name) => element("span", { className: "flag" }, name)),
        ),
      );
      row.querySelector("b").textContent = entry.score_text ?? "";
    }
    return row;
  }
}
