"""The colour-swap benchmark: four ManiSkill tasks, solved by motion planning."""
