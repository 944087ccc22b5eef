"""Model-written sentences for simulated reasons: for each reward term, and for more or less of each aspect.

A term has the same sentences in every task. Every fourth sentence of an aspect is kept for evaluation.
"""


def _lines(text: str) -> tuple[str, ...]:
    return tuple(sentence.strip() for line in text.strip().splitlines() for sentence in line.split("|"))


WORDINGS = {
    "reach": _lines("""
        it brings the gripper closer to the object | the hand is nearer to the object
        it reaches for the object more directly | it gets to the object sooner | it keeps the hand close to the object
        it closes the gap between the gripper and the object
    """),
    "grasp": _lines("""
        it grasps the object better | the gripper is lined up around the object
        it closes its fingers around the object more accurately | the fingers are better placed to grip the object
        it has a more secure grip on the object | it centres the gripper on the object for a good grasp
    """),
    "grasp_toward_goal": _lines("""
        it has a good grip while the object nears the goal | it holds the object well and is headed for the goal
        the grasp stays steady on the way to the goal | it combines a secure grip with progress to the goal
        it grips the object properly, closer to the target
        its hold on the object is better as it approaches the target
    """),
    "grasp_toward_waypoint": _lines("""
        it has a good grip while the object nears the way past the wall
        it holds the object well and is headed past the wall | the grasp stays steady on the way to the wall
        it combines a secure grip with progress toward clearing the wall
        it grips the object properly, closer to the route past the wall
        its hold on the object is better as it approaches the wall
    """),
    "lift": _lines("""
        it lifts the object off the table | it raises the object into the air | the object is picked up
        it keeps the object lifted for longer | it holds the object above the table | it gets the object off the surface
    """),
    "contact": _lines("""
        it stays in contact with the object | the gripper is touching the object | it keeps the hand right at the object
        it reaches the object and stays with it | it spends more time touching the object
        it does not lose touch with the object
    """),
    "goal_progress": _lines("""
        it moves the object closer to the goal | it brings the object nearer to the target
        the object makes more progress toward the goal | it takes the object further along the way to the target
        it closes the gap between the object and the goal | it keeps the object heading for the target
    """),
    "waypoint_progress": _lines("""
        it steers the object clear of the wall | it moves the object toward the way past the wall
        it takes a route that avoids the wall | the object gets closer to clearing the wall
        it lines the object up to get by the wall | it guides the object so as to miss the obstacle
    """),
    "past_wall": _lines("""
        it gets the object past the wall | the object is already beyond the wall | it has cleared the obstacle
        it brings the object to the far side of the wall | it leaves the wall behind
        the wall is no longer in the object's way
    """),
    "success": _lines("""
        it gets the object to the goal | it completes the task | the object is at the target
        it keeps the object on the goal for longer | it finishes the job | it delivers the object to the target position
    """),
    "hand_progress": _lines("""
        it brings the gripper closer to the goal | the hand is nearer to the target
        the gripper makes more progress toward the goal | it closes the gap between the hand and the goal
        it keeps the gripper heading for the target | the hand is further along the way to the goal
    """),
    "hand_success": _lines("""
        it gets the gripper to the goal | the hand is at the target | it keeps the gripper on the goal for longer
        the gripper arrives at the target position | the hand ends up where it should be
        it puts the hand right on the goal
    """),
    # The terms of Gymnasium's MuJoCo tasks.
    "reward_forward": _lines("it moves forward faster | it covers more ground | it gets further ahead"),
    "reward_ctrl": _lines("it uses less force | its motors work less hard | it spends less effort"),
    "reward_survive": _lines("it stays upright for longer | it keeps its balance better | it is later to fall"),
    "reward_contact": _lines("it hits the ground more softly | its impacts are gentler | it lands with less force"),
    "reward_dist": _lines("it is nearer to the target | it ends up closer to the goal | it leaves less distance to go"),
    "reward_near": _lines("""
        its hand is nearer to the object | it stays closer to the object | it reaches the object better
    """),
    "other_terms": _lines("it does better on the rest of the task | it does better in other ways"),
}
WORDINGS["goal"] = WORDINGS["goal_progress"]  # Another name for the same term.

PROGRESS = _lines("""
it gets further with the task | it makes more progress | it is closer to finishing | it gets more of the job done
it comes nearer to the goal | it does the task better | more of the task is completed | it is nearer to success
it achieves more | the robot accomplishes the objective | it is further along | it advances the task more
it is more successful | it does what was asked | the work is nearly done | it comes closer to completing the goal
it makes headway on the job | it is on its way to solving the task | its result is better | it has progressed further
it finishes more of the work | it succeeds at the job | it nears the outcome we want | the task is closer to done
it reaches the goal | the robot solves more of the problem | it fulfils the instruction | it gets the job finished
it performs the task well | less of the task remains | it is close to its objective | it delivers the desired result
""")
FAST = _lines("""
it moves faster | the hand is quicker | it moves at a higher speed | the arm travels more rapidly
it is fast | the gripper moves swiftly | it hurries | its motion is speedier
it keeps up a brisk pace | the robot moves quickly | its velocity is higher | it goes at a faster pace
it rushes along | the movement is rapid | it covers more distance in the same time | the gripper has more speed
move fast | the arm speeds along | it works at a quick tempo | be quick about it
it is the speedier of the two | the hand races across | go as fast as possible | it moves with haste
the hand is faster | the gripper travels at speed | it does not dawdle | it moves at a greater rate
the arm darts about | speed up | the robot is swift | it picks up the pace
""")
SLOW = _lines("""
it moves more slowly | the hand is slower | it moves at a lower speed | the arm travels less rapidly
it is slow | the gripper creeps along | it takes its time | its motion is unhurried
it keeps to a leisurely pace | the robot moves slowly | its velocity is lower | it goes at a slower pace
it does not rush | the movement is sluggish | it covers less distance in the same time | the gripper has less speed
move slowly | the arm crawls along | it works at a slow tempo | slow down
it is the slower of the two | the hand inches across | go as slowly as possible | it is in no hurry
the hand dawdles | the gripper travels at a crawl | it is not fast | it moves at a reduced rate
the arm plods along | take your time | the robot is slow-moving | it eases off the pace
""")
SMOOTH = _lines("""
it moves more smoothly | the motion is less jerky | its commands change gradually | the arm moves fluidly
it jitters less | there are fewer sudden changes | it is smooth | the hand shakes less
its movement is steadier | it does not twitch | the actions flow evenly | it has a smoother motion
it avoids abrupt jerks | the robot trembles less | its control is less noisy | it moves without jolts
move smoothly | the gripper glides steadily | it is less erratic | keep the motion steady
it does not vibrate | one action blends into the next | it is less shaky and choppy | its control is even, not jittery
it does not judder | its commands do not jump about | the motion is fluent | it has less jitter
the arm does not quiver | avoid jerky movements | it moves with a steady hand | the robot is less twitchy
""")
GENTLE = _lines("""
it uses less effort | it spends less energy | its commands are smaller | it applies less force
it is easier on the motors | it is gentler | it needs less power | it saves energy
the actuators work less hard | it exerts itself less | its actions are weaker | it strains the motors less
it is more economical | it uses a lighter touch | the control effort is lower | it consumes less power
use little effort | it does not push hard | it is more energy efficient | be gentle with the controls
it takes less exertion | the load on the motors is lighter | it conserves its strength | its effort is minimal
its control inputs are small | it wastes less energy | it does not strain | the motors do less work
it is less forceful | save power | it goes easy on the actuators | it puts in less effort
""")
HIGH = _lines("""
it holds the hand higher | the gripper stays further above the table | it keeps the arm raised | the hand is higher up
it stays high | it lifts the gripper more | the hand is at a greater height | it keeps well above the surface
it travels up in the air | the arm is more elevated | it leaves more room above the table | the gripper is held aloft
keep the hand high | it hovers far over the table | it takes a higher path | it raises its hand further
the robot reaches upward | it has more altitude | it stays up, away from the tabletop | the arm stays up high
raise the gripper | its hand is nearer the ceiling | it comes in from high above | it works from a greater elevation
the gripper is higher | it passes far above the table | it takes the high route | it keeps its hand up
the hand rises well clear of the table | stay up high | it approaches from further up | the arm is lifted higher
""")
LOW = _lines("""
it holds the hand lower | the gripper stays closer to the table | it keeps the arm lowered | the hand is lower down
it stays low | it drops the gripper more | the hand is at a smaller height | it keeps near the surface
it travels along the table | the arm is less elevated | it leaves less room above the table | the gripper is held down
keep the hand low | it skims the table | it takes a lower path | it lowers its hand further
the robot reaches downward | it has less altitude | it stays down by the tabletop | the arm stays down low
lower the gripper | its hand is nearer the floor | it comes in from low down | it works close to the ground
the gripper is lower | it passes just above the table | it takes the low route | it keeps its hand down
the hand sinks toward the table | stay down low | it approaches from further down | the arm is brought lower
""")
DIRECT = _lines("""
it takes a more direct path | the hand moves in a straighter line | it wanders less | its route is straighter
it makes fewer detours | it goes straight | the gripper does not zigzag | it meanders less
it does not double back | its path has fewer turns | it keeps to one heading | the arm travels more directly
it makes a beeline | its trajectory is less winding | it holds its course | it does not stray from a straight line
move in a straight line | the path is less crooked | it does not roam about | take the direct route
it weaves less | its track is more linear | it avoids going in circles | it goes without detours
it follows a straight path | the hand does not veer off | its route has fewer bends | it heads straight there
it does not go back and forth | do not wander | it takes no roundabout way | the path curves less
""")
OPEN = _lines("""
it keeps the gripper open | the fingers are further apart | it opens its hand wider | the jaws stay open
it spreads its fingers | the gripper is open wide | it leaves a wide gap between the fingers | its claw is more open
it unclenches the gripper | the hand stays open | it holds the jaws apart | the fingers are spread out
open the gripper | the opening of the gripper is larger | it works with open fingers | keep the fingers apart
the claw is opened up | it widens its grip | the pincers are parted | the robot has its gripper opened
its jaws gape | it separates the fingers | it has an open hand | the gap between the jaws is wider
the gripper is not closed | it keeps the jaws wide | the gripper's fingers stay spread | it opens the claw
it leaves the gripper unclamped | open the jaws | the fingers are wide apart | it keeps its hand opened
""")
CLOSED = _lines("""
it keeps the gripper closed | the fingers are closer together | it closes its hand more | the jaws stay shut
it pinches its fingers | the gripper is shut tight | it leaves no gap between the fingers | its claw is more closed
it clenches the gripper | the hand stays closed | it holds the jaws together | the fingers are pressed together
close the gripper | the opening of the gripper is smaller | it works with closed fingers | keep the fingers together
the claw is clamped shut | it narrows its grip | the pincers are squeezed | the robot has its gripper shut
its jaws are clamped | it brings the fingers together | it makes a fist | the gap between the jaws is narrower
the gripper is not open | it keeps the jaws tight | the gripper's fingers stay pinched | it shuts the claw
it leaves the gripper clamped | shut the jaws | the fingers touch each other | it keeps its hand clenched
""")
