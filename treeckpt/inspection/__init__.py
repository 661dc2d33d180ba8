"""HTML, text and treescope renderings. No view reads an array, and only that of a live tree imports torch."""
