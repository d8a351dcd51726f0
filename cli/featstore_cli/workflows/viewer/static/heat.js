// The locations of a feature set, and heatmaps over them.

const [FRAMED_FROM, FRAME] = [160, 4]; // px

/** `data` has the size of a cell, and then each centre, as pairs of x and y. */
export class Grid {
  constructor(data) {
    [this.width, this.height] = data;
    this.xy = data.subarray(2);
    this.length = this.xy.length / 2;
  }

  /** The row whose cell holds the point, or -1. */
  rowAt(x, y) {
    const { xy, width, height } = this;
    let best = -1;
    let least = 0.5001;
    for (let row = 0; row < this.length; row++) {
      const offset = Math.max(Math.abs(xy[2 * row] - x) / width, Math.abs(xy[2 * row + 1] - y) / height);
      if (offset < least) [best, least] = [row, offset];
    }
    return best;
  }

  /** A row's cell as Leaflet takes it: two corners, each as y and x. */
  bounds(row) {
    const [x, y] = this.xy.subarray(2 * row);
    return L.latLngBounds([y - this.height / 2, x - this.width / 2], [y + this.height / 2, x + this.width / 2]);
  }
}

/** Writes pixels directly, since drawing 200,000 rectangles would stall the page. */
export const HeatLayer = L.GridLayer.extend({
  initialize(grid, layer, options) {
    L.setOptions(this, { tileSize: 512, minZoom: -30, updateWhenZooming: false, className: "heat", ...options });
    const rgba = Uint8Array.from({ length: 1024 }, (_, at) => (at % 4 === 3 ? 255 : layer.colours[at - (at >> 2)]));
    const palette = new Uint32Array(rgba.buffer);
    const span = layer.high - layer.low || 1;
    this.grid = grid;
    this.values = layer.values;
    this.digits = layer.digits;
    this.colours = new Uint32Array(grid.length);
    layer.values.forEach((value, row) => {
      const step = Math.round(255 * Math.min(1, Math.max(0, (value - layer.low) / span)));
      if (!Number.isNaN(value)) this.colours[row] = palette[step];
    });
  },

  /** Large cells are framed and not filled, so that the tissue keeps its own colours. */
  isFramed(zoom) {
    return this.options.overTissue && this.grid.width * 2 ** Math.round(zoom) >= FRAMED_FROM;
  },

  createTile({ x, y, z }) {
    const side = this.options.tileSize;
    const image = new ImageData(side, side);
    const pixels = new Uint32Array(image.data.buffer);
    const paint = (colour, left, top, right, bottom) => {
      left = Math.max(0, left);
      right = Math.min(side, right);
      for (let line = Math.max(0, top); left < right && line < Math.min(side, bottom); line++) {
        pixels.fill(colour, line * side + left, line * side + right);
      }
    };
    const { xy, length } = this.grid;
    const [zoom, framed] = [2 ** z, this.isFramed(z)];
    const halfX = (this.grid.width * zoom) / 2;
    const halfY = (this.grid.height * zoom) / 2;
    for (let row = 0; row < length; row++) {
      const middleX = xy[2 * row] * zoom - x * side;
      const middleY = xy[2 * row + 1] * zoom - y * side;
      const outside = middleY + halfY < -1 || middleY - halfY > side || middleX + halfX < -1 || middleX - halfX > side;
      if (outside || !this.colours[row]) continue;
      const left = Math.round(middleX - halfX);
      const top = Math.round(middleY - halfY);
      const right = Math.max(left + 1, Math.round(middleX + halfX));
      const bottom = Math.max(top + 1, Math.round(middleY + halfY));
      paint(this.colours[row], left, top, right, bottom);
      if (framed) paint(0, left + FRAME, top + FRAME, right - FRAME, bottom - FRAME);
    }
    const tile = Object.assign(document.createElement("canvas"), { width: side, height: side });
    tile.getContext("2d").putImageData(image, 0, 0);
    return tile;
  },
});
