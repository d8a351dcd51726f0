"""Files in a folder, in a zip or on S3: durable writes, locks, and safe output files."""
