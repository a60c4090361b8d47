"""The primitives: one record and one public function for each, all going through `apply`."""
