"""From slide files to pixels in microns: finding, opening, resampling, tissue and the grid."""
