"""Local disks and fsspec file systems, behind one small interface."""
