"""What is measured against the clock or beside a peer: one module for each benchmark."""
