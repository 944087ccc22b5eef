"""What each stored column and each split means."""

SPLITS = {
    "train": "For fitting.",
    "validation": "Other episodes of the training tasks.",
    "test_swapped": "Validation's pairs, with the confounding cue exchanged and nothing else.",
    "test_heldout": "Tasks that train does not have.",
}
PAIRS = {
    "pair_id": "Derived from the two segments in order, so it is the same in every label set.",
    "task": "The task's name.",
    "instruction": "The task as a sentence.",
    "episode_a": "The `episode_id` of segment a.",
    "start_a": "Segment a's first step.",
    "episode_b": "The `episode_id` of segment b.",
    "start_b": "Segment b's first step.",
    "length": "The steps in segment a, and in b unless `length_b` says otherwise.",
    "label": "The probability that a is preferred, from 0 to 1. A tie is 0.5. A skipped pair has no row.",
    "score_a": "The teacher's score of a, or null.",
    "score_b": "The teacher's score of b, or null.",
    "reason": "Why the winner won, or null. It was written knowing the label, so never give it to a predictor.",
    "reason_key": "A short name for what the reason says, such as a reward term; or null.",
    "annotator": "Who or what gave the label.",
    "length_b": "The steps in segment b, where they differ; otherwise null. Left out where no row has one.",
    "votes": "The labels that were merged into `label`, or null. A model's two are with a shown first, and with b. "
    "Left out where no row has any.",
}
EPISODES = {
    "episode_id": "Derived from the content.",
    "task": "The task's name.",
    "policy": "The behaviour policy that acted.",
    "seed": "The seed of the start layout.",
    "success": "Whether the episode reached success.",
    "success_step": "The first step whose action reached success.",
    "terminated": "False where the episode was cut off.",
    "observations": "(T + 1, D), or (T, D) where the final observation is unknown. The manifest names the D columns.",
    "actions": "(T, A). Action t is taken in observation t and earns reward t. A discrete action is its number.",
    "rewards": "(T)",
    "reward_terms": "(T, K) weighted terms that sum to `rewards`. The manifest names them for each task. "
    "Where the last is `reward_minus_stages`, the others are stages of the task, and no part of its reward.",
    "raw_actions": "(T, A) the policy's Gaussian samples, before clipping or squashing.",
    "policy_means": "(T, A) the means of those samples.",
    "policy_stds": "(T, A) their standard deviations.",
    "log_probs": "(T) the log-probability of each action. A Gaussian one is the log-density of `raw_actions`.",
    "value_steps": "The steps at which the expert's value was measured.",
    "values": "The expert's discounted return from the state at each of `value_steps`.",
    "sim_states": "(T + 1, S) the poses or joint positions that a renderer needs.",
    "attributes": "Facts of the scene, as JSON text.",
}
VIDEOS = {
    "episode_id": "The episode shown.",
    "video": "An MP4 as `bytes` and `path`. Frame t is observation t.",
}
