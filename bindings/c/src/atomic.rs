//! Atomic operations, for both layers.

use ucrux::uct::{AtomicOp, AtomicWord};

use crate::{arguments::invalid, status::Failure};

/// Adds the operand, wrapping around.
pub const UCRUX_ATOMIC_ADD: u32 = 0;
/// Bitwise and.
pub const UCRUX_ATOMIC_AND: u32 = 1;
/// Bitwise or.
pub const UCRUX_ATOMIC_OR: u32 = 2;
/// Bitwise exclusive or.
pub const UCRUX_ATOMIC_XOR: u32 = 3;
/// Stores the operand.
pub const UCRUX_ATOMIC_SWAP: u32 = 4;
/// Stores the operand if the word has the expected value.
pub const UCRUX_ATOMIC_COMPARE_SWAP: u32 = 5;

pub(crate) enum Atomic {
    Narrow(AtomicOp<u32>),
    Wide(AtomicOp<u64>),
}

pub(crate) fn decode(
    op: u32,
    width: usize,
    operand: u64,
    expected: u64,
) -> Result<Atomic, Failure> {
    match (width, u32::try_from(operand), u32::try_from(expected)) {
        (8, ..) => of_width(op, operand, expected).map(Atomic::Wide),
        (4, Ok(operand), Ok(expected)) => of_width(op, operand, expected).map(Atomic::Narrow),
        (4, ..) => Err(invalid("an operand does not fit in 4 bytes")),
        _ => Err(invalid(format_args!(
            "an atomic's width is 4 or 8, not {width}"
        ))),
    }
}

fn of_width<T: AtomicWord>(op: u32, new: T, expected: T) -> Result<AtomicOp<T>, Failure> {
    Ok(match op {
        UCRUX_ATOMIC_ADD => AtomicOp::Add(new),
        UCRUX_ATOMIC_AND => AtomicOp::And(new),
        UCRUX_ATOMIC_OR => AtomicOp::Or(new),
        UCRUX_ATOMIC_XOR => AtomicOp::Xor(new),
        UCRUX_ATOMIC_SWAP => AtomicOp::Swap(new),
        UCRUX_ATOMIC_COMPARE_SWAP => AtomicOp::CompareSwap { expected, new },
        _ => {
            return Err(invalid(format_args!(
                "{op} is not a UCRUX_ATOMIC_ operation"
            )));
        }
    })
}
