"""Pictures that need the slides themselves: contact sheets, galleries and large heatmaps."""
