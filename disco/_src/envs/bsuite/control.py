"""bsuite's games of control: a pole on a cart, and a car in a valley.

The actions push left, not at all, and right.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.types import Array, Tree
from disco._src.envs.base import Step
from disco._src.envs.bsuite.game import Draws, Game, row

_STEPS = 1000

# The cart and its pole (Barto et al. 1983), in metres, kilograms and seconds.
_GRAVITY = 9.8
_FORCE = 10.0
_POLE_MASS = 0.1
_TOTAL_MASS = 1.1
_HALF_LENGTH = 0.5
_TRACK = 3.0  # To either side.
_TICK = 0.01
_JITTER = 0.05  # Of each number at a start, to either side.
_LEAST_HEIGHT = 0.8  # The cosine of a balanced pole's angle.
_MOST_SPIN = 1.0  # Of a pole that has been swung up.
_COST_OF_PUSHING = 0.1

# The car (Moore 1990).
_WALL = -1.2
_GOAL = 0.5
_END = 0.6
_TOP_SPEED = 0.07
_ENGINE = 0.001
_SLOPE = 0.0025


class Cart(NamedTuple):
    """Each is []."""

    position: Array
    speed: Array
    angle: Array  # From upright, between -π and π.
    spin: Array
    time: Array  # int


@dataclasses.dataclass(frozen=True)
class Cartpole(Game):
    """Each step pays 1, until the pole falls or the cart leaves the track. It has no task."""

    episodes = 1000
    num_actions = 3

    @property
    def uniforms(self) -> tuple[int, int]:
        return 4, 0

    def blank(self) -> Tree:
        return None

    def longest(self, own: Tree) -> int:
        return _STEPS + 1  # bsuite's clock adds up to just under ten seconds in 1,000 ticks.

    def begin(self, own: Tree, uniform: Array) -> tuple[Cart, Array]:
        cart = _near_rest(uniform, angle=0)
        return cart, row(*_features(cart))

    def move(self, own: Tree, state: Cart, action: Array, draws: Draws) -> Step:
        cart = _pushed(state, action)
        is_balanced = (jnp.cos(cart.angle) > _LEAST_HEIGHT) & (abs(cart.position) < _TRACK)
        is_over = ~is_balanced | (cart.time > _STEPS)
        return Step(cart, row(*_features(cart)), is_balanced.astype(float), is_over)


class Target(NamedTuple):
    height: ArrayLike  # []: the cosine of the pole's angle must be above this.
    width: ArrayLike  # []: the cart must be within this of the middle.


@dataclasses.dataclass(frozen=True)
class Swingup(Cartpole):
    """The pole starts hanging. A push costs 0.1, and a steady pole within the `Target` pays 1."""

    def blank(self) -> Target:
        return Target(jnp.float32(0), jnp.float32(0))

    def begin(self, own: Target, uniform: Array) -> tuple[Cart, Array]:
        cart = _near_rest(uniform, angle=jnp.pi)
        return cart, self._observe(own, cart)

    def move(self, own: Target, state: Cart, action: Array, draws: Draws) -> Step:
        cart = _pushed(state, action)
        is_up = (jnp.cos(cart.angle) > own.height) & self._conditions(own, cart).all()
        reward = is_up - _COST_OF_PUSHING * (action != 1)
        is_over = (abs(cart.position) > _TRACK) | (cart.time > _STEPS)
        return Step(cart, self._observe(own, cart), reward, is_over)

    def _conditions(self, target: Target, cart: Cart) -> Array:
        """[2] bool: the cart is near the middle, and the pole is steady."""
        return jnp.stack([abs(cart.position) < target.width, abs(cart.spin) < _MOST_SPIN])

    def _observe(self, target: Target, cart: Cart) -> Array:
        return row(*_features(cart), jnp.where(self._conditions(target, cart), 1, -1))


def _near_rest(uniform: Array, angle: float) -> Cart:
    """From `uniform` [4]."""
    position, speed, tilt, spin = _JITTER * (2 * uniform - 1)
    return Cart(position, speed, angle + tilt, spin, jnp.int32(0))


def _pushed(cart: Cart, action: Array) -> Cart:
    """One step of Euler's method."""
    sine = jnp.sin(cart.angle)
    cosine = jnp.cos(cart.angle)
    lever = _POLE_MASS * _HALF_LENGTH / _TOTAL_MASS
    thrust = (action - 1) * _FORCE / _TOTAL_MASS + lever * cart.spin**2 * sine
    turning = (_GRAVITY * sine - cosine * thrust) / (4 / 3 * _HALF_LENGTH - lever * cosine**2)
    angle = cart.angle + _TICK * cart.spin
    return Cart(
        position=cart.position + _TICK * cart.speed,
        speed=cart.speed + _TICK * (thrust - lever * turning * cosine),
        angle=angle - 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi)),
        spin=cart.spin + _TICK * turning,
        time=cart.time + 1,
    )


def _features(cart: Cart) -> list[Array]:
    """Six of []."""
    of_cart = [cart.position / _TRACK, cart.speed / _TRACK]
    return [*of_cart, jnp.sin(cart.angle), jnp.cos(cart.angle), cart.spin, cart.time / _STEPS]


class Car(NamedTuple):
    """Each is []."""

    position: Array
    speed: Array
    time: Array  # int


@dataclasses.dataclass(frozen=True)
class MountainCar(Game):
    """Each step costs 1, until the car has rocked itself up the hill. It has no task."""

    episodes = 1000
    num_actions = 3

    @property
    def uniforms(self) -> tuple[int, int]:
        return 1, 0

    def blank(self) -> None:
        return None

    def longest(self, own: None) -> int:
        return _STEPS

    def begin(self, own: None, uniform: Array) -> tuple[Car, Array]:
        car = Car(-0.6 + 0.2 * uniform[0], jnp.zeros(()), jnp.int32(0))
        return car, row(car.position, 0, 0)

    def move(self, own: None, state: Car, action: Array, draws: Draws) -> Step:
        speed = state.speed + _ENGINE * (action - 1) - _SLOPE * jnp.cos(3 * state.position)
        speed = jnp.clip(speed, -_TOP_SPEED, _TOP_SPEED)
        position = jnp.clip(state.position + speed, _WALL, _END)
        speed = jnp.where(position <= _WALL, jnp.maximum(speed, 0), speed)
        time = state.time + 1
        is_over = (position >= _GOAL) | (time >= _STEPS)
        return Step(Car(position, speed, time), row(position, speed, time / _STEPS), -1.0, is_over)
