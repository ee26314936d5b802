"""What the bridges to all simulators share."""
