"""From an open slide to patches: canvas, tissue mask, grid, stain fit and cutting."""
