"""Drawing Meta-World: its cameras, colours, meshes and scenes."""
