"""The figures and measured tables of these pages. The site leaves this folder out."""
