"""The experiments: a shell script for each algorithm, speed/, gpu/, and the results/ that they have left."""
