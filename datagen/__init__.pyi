from .doctor import Finding as Finding
from .doctor import diagnose as diagnose
from .maniskill.generate import generate_maniskill as generate_maniskill
from .maniskill.settings import ManiSkillSettings as ManiSkillSettings
from .metaworld.clips import MetaWorldRenderer as MetaWorldRenderer
from .metaworld.env import MetaWorldEnv as MetaWorldEnv
from .metaworld.generate import generate_metaworld as generate_metaworld
from .metaworld.settings import MetaWorldSettings as MetaWorldSettings
