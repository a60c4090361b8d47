"""What any model importer needs: shape arithmetic on the host, and general operations lowered to the primitives."""
