// Ties the list, the stage and the inspector to the address, so that Back and bookmarks work.

import { Grid } from "./heat.js";
import { Inspector } from "./inspector.js";
import { SlideList } from "./list.js";
import { Refusal, byId, element, fill, floats, json, link } from "./page.js";
import { Stage } from "./stage.js";

const [NONE, SIMILARITY] = ["None", "Similarity"];
const SEEN = { slide: "held out in training", patient: "patient held out in training" };

/** A slide that is being looked at. Its grids and layers are fetched once, when they are needed. */
class OpenSlide {
  layers = [];
  #fetched = new Map();

  constructor(id) {
    this.id = id;
    this.opened = json("slide", { slide: id }).then((info) => Object.assign(this, info));
  }

  grid(set) {
    return this.#once(set, async () => new Grid(await floats("centers", { slide: this.id, set })));
  }

  layer(name) {
    const at = this.layers.findIndex((layer) => layer.name === name);
    if (at < 0) return null;
    return this.#once(at, async () => ({ ...this.layers[at], values: await floats("values", { slide: this.id, layer: at }) }));
  }

  #once(key, fetch) {
    if (!this.#fetched.has(key)) this.#fetched.set(key, fetch());
    return this.#fetched.get(key);
  }
}

const list = new SlideList();
const stage = new Stage((x, y) => choose(preferredSet, x, y));
const inspector = new Inspector((id) => list.entries.get(id));
let cohort, slide, place, preferredSet, preferredLayer, clicked, layerBeforeHiding;
let heatRequests = 0;

async function refresh() {
  cohort = await json("cohort");
  list.update(cohort);
  if (slide?.entry) describe(list.entries.get(slide.id) ?? slide.entry);
  if (cohort.status) setTimeout(refresh, 700 + cohort.slides.length / 2);
}

async function navigate() {
  const wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  wanted.slide ??= list.shown[0]?.id;
  if (wanted.slide === undefined) throw new Refusal("This store has no slides yet.");
  const hash = location.hash;
  const isNew = wanted.slide !== slide?.id || !slide.entry;
  const own = (slide = isNew ? new OpenSlide(wanted.slide) : slide);
  place = wanted.row && wanted.set ? { slide: wanted.slide, set: wanted.set, row: wanted.row } : null;
  list.select(own.id);
  await own.opened.catch((error) => {
    if (own === slide) clear();
    throw error;
  });
  if (own !== slide) return;
  if (isNew) open(own);
  if (place) {
    const grid = await own.grid(place.set);
    if (hash !== location.hash) return;
    if (!grid.xy.subarray(2 * place.row).length) throw new Refusal(`There is no row ${place.row}.`);
    preferredSet = place.set;
    const cell = grid.bounds(+place.row);
    stage.mark(cell, hash !== clicked);
    // Just off the centre, which is the corner of four cells of a finer grid.
    inspector.showLocation(own, place, (set) => choose(set, cell.getCenter().lng + 1, cell.getCenter().lat + 1));
  } else {
    stage.mark(null);
  }
  clicked = null;
  await showHeat(isNew);
}

function clear() {
  byId("stage").hidden = true;
  for (const id of ["title", "facts", "notices", "inspector"]) byId(id).replaceChildren();
}

function open(own) {
  document.title = `${own.id} – featstore`;
  describe(own.entry);
  byId("stage").hidden = false;
  stage.open(own);
  fill(byId("layer"), [[NONE, cohort.score ? "Scoring…" : NONE]]);
  json("layers", { slide: own.id }).then(({ entry, layers }) => {
    if (own !== slide) return;
    Object.assign(own, { entry, layers });
    describe(entry);
    const names = [NONE, ...layers.map((layer) => layer.name), ...(own.sets.length ? [SIMILARITY] : [])];
    fill(byId("layer"), names.map((name) => [name, name]));
    const usual = layers[0]?.is_score ? layers[0].name : NONE;
    byId("layer").value = names.includes(preferredLayer) ? preferredLayer : usual;
    return showHeat(true);
  });
}

function describe(entry) {
  const fact = (name, value) => value != null && element("span", {}, `${name}: `, element("b", {}, value));
  const facts = [
    fact(cohort.target, entry.label),
    fact(slide.layers.find((layer) => layer.is_score)?.title ?? cohort.score, entry.score_text),
    fact("Call", entry.call),
    entry.seen && element("span", {}, SEEN[entry.seen]),
    fact("Site", entry.site),
    fact("Patient", entry.patient),
    fact("Locations", entry.locations?.toLocaleString("en")),
  ];
  byId("title").textContent = entry.id;
  byId("facts").replaceChildren(...facts.filter(Boolean));
  const flags = Object.entries(entry.flags).map(([name, why]) => element("p", {}, element("span", { className: "flag" }, name), why));
  const notices = [slide.notice, entry.warning].filter(Boolean).map((text) => element("p", {}, text));
  byId("notices").replaceChildren(...flags, ...notices);
}

/** Without `changed`, only what depends on the chosen location is drawn again. */
async function showHeat(changed) {
  const [own, name] = [slide, byId("layer").value];
  const request = changed || name === SIMILARITY || !place ? ++heatRequests : null;
  if (!request) return;
  const layer = await (name === SIMILARITY ? place && json("similarity", place) : own.layer(name));
  const grid = layer && (await own.grid(layer.set));
  const ranked = layer ?? (own.layers[0]?.is_score ? await own.layer(own.layers[0].name) : null);
  if (request !== heatRequests || own !== slide) return;
  // With no picture under it and no heatmap, a slide would have nothing to click on.
  if (layer || own.source || !own.sets.length) stage.showHeat(grid, layer);
  else stage.showHeat(...(await blankCells(own)));
  if (!place) inspector.showSlide(own, ranked);
}

async function blankCells(own) {
  const grid = await own.grid(own.sets[0].name);
  const colours = Array(768).fill(150);
  return [grid, { colours, low: 0, high: 1, values: new Float32Array(grid.length) }];
}

async function choose(wantedSet, x, y) {
  const own = slide;
  const set = (own.sets.find(({ name }) => name === wantedSet) ?? own.sets[0])?.name;
  const row = set ? (await own.grid(set)).rowAt(x, y) : -1;
  if (own === slide) location.hash = clicked = link(row < 0 ? { slide: own.id } : { slide: own.id, set, row });
}

function chooseLayer(name) {
  byId("layer").value = preferredLayer = name;
  showHeat(true);
}

const visit = (id) => id !== undefined && (location.hash = link({ slide: id }));
const KEYS = {
  j: () => visit(list.neighbour(1)),
  k: () => visit(list.neighbour(-1)),
  f: () => stage.fit(),
  escape: () => visit(slide.id),
  h() {
    const name = byId("layer").value;
    chooseLayer(name === NONE ? (layerBeforeHiding ?? slide.layers[0]?.name ?? NONE) : NONE);
    layerBeforeHiding = name === NONE ? undefined : name;
  },
};

addEventListener("keydown", ({ key, target, ctrlKey, metaKey, altKey }) => {
  const typing = target.matches("input[type=search], input[type=number], select");
  if (!(typing || ctrlKey || metaKey || altKey) && slide?.entry) KEYS[key.toLowerCase()]?.();
});
addEventListener("hashchange", navigate);
addEventListener("unhandledrejection", (event) => {
  byId("notices").append(element("p", { role: "alert" }, event.reason.message));
  if (event.reason instanceof Refusal) event.preventDefault();
});
byId("layer").onchange = ({ target }) => (chooseLayer(target.value), target.blur());
refresh().then(navigate);
