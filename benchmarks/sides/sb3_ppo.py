"""One run of Stable-Baselines3's PPO, in a Python that has it. It imports nothing of disco.

Its argument is a JSON object, and it prints another.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize


def run(env: str, seed: int, steps: int, num_envs: int, episodes: int, ppo: Any) -> dict[str, Any]:
    torch.set_num_threads(1)
    started = time.process_time()
    envs = VecNormalize(make_vec_env(env, num_envs, seed), gamma=ppo["gamma"])
    model = stable_baselines3.PPO("MlpPolicy", envs, seed=seed, device="cpu", **ppo)
    model.learn(steps)
    envs.training = False
    # The Monitor under the normalisation reports raw returns. Actions are drawn, as ours are.
    returns, _ = evaluate_policy(
        model, envs, episodes, deterministic=False, return_episode_rewards=True
    )
    return {
        "score": float(np.mean(returns)),
        "seconds": time.process_time() - started,
        "version": f"Stable-Baselines3 {stable_baselines3.__version__}, torch {torch.__version__}",
    }


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))))
