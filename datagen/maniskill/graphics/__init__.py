"""Drawing stored poses, and finding a Vulkan driver to draw them with."""
