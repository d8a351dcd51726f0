// The slide itself: tiles, heatmap, outlines, scale bar and overview. At zoom 0 a pixel of the
// screen is one of the scan. Leaflet writes a point as y, x.

import { HeatLayer } from "./heat.js";
import { address, byId, element, figure, microns } from "./page.js";

const OUTLINE_COLOURS = ["#00c853", "#ffd600", "#00b8d4", "#ff6d00", "#000000", "#2962ff"];
const MAGNIFICATIONS = [2.5, 5, 10, 20, 40];
const TOP_DOWN = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });

export class Stage {
  map = L.map("map", {
    crs: TOP_DOWN, attributionControl: false, zoomSnap: 0, wheelPxPerZoomLevel: 40,
    minZoom: -30, maxZoom: 3, doubleClickZoom: false, fadeAnimation: false, preferCanvas: true,
  });
  #slide;
  #tiles = L.layerGroup().addTo(this.map);
  #outlines = L.layerGroup();
  #marks = L.layerGroup().addTo(this.map);
  #colours = new Map();
  #heat;
  #legendValue = element("b");

  /** `onClick` gets x and y. */
  constructor(onClick) {
    this.map.on("click", ({ latlng }) => onClick(latlng.lng, latlng.lat));
    this.map.on("move zoom", () => this.#drawBearings());
    this.map.on("mousemove", ({ latlng }) => this.#showValueAt(latlng));
    new ResizeObserver(() => this.map.invalidateSize()).observe(byId("map"));
    this.map.on("zoomend", () => this.#setOpacity());
    byId("opacity").oninput = () => this.#setOpacity();
    byId("outlines").onchange = () => this.#toggleOutlines();
    byId("overview").onclick = ({ offsetX, offsetY, target }) => {
      const [width, height] = this.#slide.size;
      this.map.panTo([(offsetY / target.height) * height, (offsetX / target.width) * width]);
    };
    this.#toggleOutlines();
  }

  open(slide) {
    this.#slide = slide;
    this.showHeat(null);
    for (const group of [this.#tiles, this.#outlines, this.#marks]) group.clearLayers();
    const [width, height] = slide.size;
    this.map.invalidateSize();
    this.map.options.minZoom = Math.min(0, Math.log2(200 / Math.max(width, height)));
    this.fit();
    if (slide.source) this.#tiles.addLayer(this.#tileLayer(slide));
    for (const feature of slide.outlines) this.#outlines.addLayer(this.#outline(feature));
    byId("outlines-tool").hidden = !slide.outlines.length;
    if (slide.entry.thumbnail) byId("overview").firstChild.src = address("overview", { slide: slide.entry.id, side: 300 });
    const zooms = MAGNIFICATIONS.filter((power) => slide.source === "file" && 10 / power > slide.mpp / 1.1);
    byId("zooms").replaceChildren(
      element("button", { onclick: () => this.fit() }, "Fit"),
      ...zooms.map((power) => element("button", { onclick: () => this.#magnify(power) }, `${power}×`)),
    );
  }

  fit() {
    const [left, top, right, bottom] = this.#slide.tissue;
    this.map.fitBounds([[top, left], [bottom, right]], { animate: false, padding: [24, 24] });
  }

  /** Frames a location, or none. With `go`, the map moves there. */
  mark(bounds, go) {
    this.#marks.clearLayers();
    if (!bounds) return;
    for (const [color, weight] of [["#000", 5], ["#ffea00", 2.5]]) {
      this.#marks.addLayer(L.rectangle(bounds, { color, weight, fill: false, interactive: false }));
    }
    if (!go) return;
    const zoom = this.#slide.source === "file" ? Math.floor(this.map.getBoundsZoom(bounds.pad(0.75))) : -Infinity;
    this.map.setView(bounds.getCenter(), Math.max(Math.min(zoom, 0), this.map.getZoom()), { animate: false });
  }

  showHeat(grid, layer) {
    this.#heat?.remove();
    this.#heat = grid && new HeatLayer(grid, layer, { overTissue: this.#slide.source === "file", zIndex: 2 });
    this.#setOpacity();
    const legend = byId("legend");
    this.#heat?.addTo(this.map);
    legend.hidden = !layer?.title;
    if (legend.hidden) return;
    const [title, ramp, ticks] = legend.children;
    this.#legendValue.textContent = "";
    title.replaceChildren(element("span", {}, layer.title), this.#legendValue);
    const pen = ramp.getContext("2d");
    for (let step = 0; step < 256; step++) {
      pen.fillStyle = `rgb(${layer.colours.slice(3 * step, 3 * step + 3)})`;
      pen.fillRect(step, 0, 1, 1);
    }
    const white = layer.mark && `white is ${layer.mark[0]}, ${figure(layer.mark[1], layer.digits)}`;
    const texts = [figure(layer.low, layer.digits), white, figure(layer.high, layer.digits)];
    ticks.replaceChildren(...texts.map((text) => element("span", { className: text === white ? "quiet" : "" }, text)));
  }

  #tileLayer({ entry, size, tile, finest }) {
    const dense = devicePixelRatio > 1.2 ? 1 : 0;
    const Tiles = L.TileLayer.extend({
      getTileUrl: ({ x, y, z }) => address("tile", { slide: entry.id, level: -z - dense, x, y }),
      // Leaflet would take the nearest level, and enlarge it by up to 40%.
      _clampZoom() {
        return Math.min(Math.ceil(this._map.getZoom() - 0.15), -finest - dense);
      },
    });
    const bounds = [[0, 0], [size[1], size[0]]];
    return new Tiles("", { tileSize: tile >> dense, minZoom: -30, bounds, updateWhenZooming: false, zIndex: 1 });
  }

  #outline(feature) {
    const { name } = feature.properties;
    if (!this.#colours.has(name)) this.#colours.set(name, OUTLINE_COLOURS[this.#colours.size % OUTLINE_COLOURS.length]);
    const style = { color: this.#colours.get(name), weight: 3, fillOpacity: 0 };
    return L.geoJSON(feature, { style }).bindTooltip(element("span", {}, name), { sticky: true });
  }

  #setOpacity() {
    const opacity = byId("opacity").valueAsNumber;
    this.#heat?.setOpacity(this.#heat.isFramed(this.map.getZoom()) ? Math.min(1, 2 * opacity) : opacity);
  }

  #toggleOutlines() {
    if (byId("outlines").checked) this.#outlines.addTo(this.map);
    else this.#outlines.remove();
  }

  #magnify(power) {
    const zoom = Math.log2((this.#slide.mpp * power) / 10);
    const chosen = this.#marks.getLayers()[0]?.getCenter();
    const center = chosen && this.map.getBounds().contains(chosen) ? chosen : this.map.getCenter();
    // A scan at 0.2527 µm/px counts as 40×, and is sharpest at its own levels.
    this.map.setView(center, Math.abs(zoom - Math.round(zoom)) < 0.15 ? Math.round(zoom) : zoom);
  }

  #showValueAt({ lat, lng }) {
    const value = this.#heat?.values[this.#heat.grid.rowAt(lng, lat)];
    this.#legendValue.textContent = Number.isFinite(value) ? figure(value, this.#heat.digits) : "";
  }

  #drawBearings() {
    const { mpp, size, entry } = this.#slide;
    byId("scale").hidden = !mpp;
    if (mpp) {
      const perPixel = mpp / 2 ** this.map.getZoom();
      const power = 10 ** Math.floor(Math.log10(160 * perPixel));
      const length = power * [5, 2, 1].find((step) => step * power <= 160 * perPixel);
      const [text, bar] = byId("scale").children;
      text.textContent = `${microns(length)} · ${+(10 / perPixel).toPrecision(2)}×`;
      bar.style.width = `${length / perPixel}px`;
    }
    const view = this.map.getBounds();
    const [left, top, right, bottom] = this.#slide.tissue;
    byId("overview").hidden = !entry.thumbnail || view.contains([[top, left], [bottom, right]]);
    Object.assign(byId("overview").lastChild.style, {
      left: `${(100 * view.getWest()) / size[0]}%`,
      top: `${(100 * view.getSouth()) / size[1]}%`,
      width: `${(100 * (view.getEast() - view.getWest())) / size[0]}%`,
      height: `${(100 * (view.getNorth() - view.getSouth())) / size[1]}%`,
    });
  }
}
