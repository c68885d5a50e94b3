"""The templates that report.html includes. This file makes the wheel include them."""
