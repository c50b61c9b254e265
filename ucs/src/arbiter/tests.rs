//! Random sequences of calls, made on the real thing and on a model of plain queues.

use std::{
    collections::VecDeque,
    panic::{self, AssertUnwindSafe},
    rc::Rc,
};

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::{Arbiter, Element, Link, RoundRobin, Verdict};

const GROUPS: u32 = 4;

#[derive(Clone, Debug)]
struct Node(Rc<(u32, Link<Node>)>);

impl Node {
    fn new(number: u32) -> Self {
        Self(Rc::new((number, Link::default())))
    }

    fn number(&self) -> u32 {
        self.0.0
    }
}

impl Element for Node {
    fn link(&self) -> &Link<Self> {
        &self.0.1
    }
}

/// A call that may also be made from inside a dispatch.
#[derive(Clone, Copy, Debug)]
enum Call {
    Push(u32, u32),
    Schedule(u32),
    Pop(u32),
    Purge(u32),
}

/// What one callback does: its calls, and then its verdict or, with `None`, a panic.
type Turn = (Vec<Call>, Option<Verdict>);

/// What a call or a turn showed, as a group and element numbers.
type Seen = Vec<(u32, Vec<u32>)>;

#[derive(Default)]
struct Model {
    groups: [VecDeque<u32>; GROUPS as usize],
    turns: VecDeque<u32>,
}

impl Model {
    fn schedule(&mut self, group: u32) {
        if !self.groups[group as usize].is_empty() && !self.turns.contains(&group) {
            self.turns.push_back(group);
        }
    }

    fn call(&mut self, call: Call, seen: &mut Seen) {
        match call {
            Call::Push(group, number) => self.groups[group as usize].push_back(number),
            Call::Schedule(group) => self.schedule(group),
            Call::Pop(group) => seen.push((
                group,
                self.groups[group as usize]
                    .pop_front()
                    .into_iter()
                    .collect(),
            )),
            Call::Purge(group) => {
                seen.push((group, self.groups[group as usize].drain(..).collect()))
            }
        }
        self.turns
            .retain(|group| !self.groups[*group as usize].is_empty());
    }

    fn dispatch(&mut self, script: &[Turn], seen: &mut Seen) {
        let mut sitting_out = Vec::new();
        for (calls, verdict) in script {
            let Some(group) = self.turns.pop_front() else {
                break;
            };
            let number = self.groups[group as usize].pop_front().unwrap();
            seen.push((group, vec![number]));
            calls.iter().for_each(|call| self.call(*call, seen));
            if !matches!(verdict, None | Some(Verdict::Remove)) {
                self.groups[group as usize].push_front(number);
            }
            match verdict {
                None | Some(Verdict::Remove | Verdict::NextGroup) => self.schedule(group),
                Some(Verdict::Deschedule) => {}
                Some(Verdict::Reschedule) => {
                    self.turns.retain(|other| *other != group);
                    sitting_out.push(group);
                }
                Some(Verdict::Stop) => {
                    self.turns.retain(|other| *other != group);
                    self.turns.push_front(group);
                }
            }
            if matches!(verdict, None | Some(Verdict::Stop)) {
                break;
            }
        }
        sitting_out
            .into_iter()
            .for_each(|group| self.schedule(group));
    }
}

fn call(arbiter: &Arbiter<Node>, call: Call, seen: &mut Seen) {
    match call {
        Call::Push(group, number) => arbiter.push(group, Node::new(number)),
        Call::Schedule(group) => arbiter.schedule(group),
        Call::Pop(group) => {
            seen.push((group, arbiter.pop(group).iter().map(Node::number).collect()))
        }
        Call::Purge(group) => seen.push((
            group,
            arbiter.purge(group).map(|node| node.number()).collect(),
        )),
    }
}

fn dispatch(arbiter: &Arbiter<Node>, script: &[Turn], seen: &mut Seen) {
    let mut turns = script.iter();
    let callback = |group, node: &Node| {
        let (calls, verdict) = turns.next().expect("the budget is kept");
        seen.push((group, vec![node.number()]));
        calls.iter().for_each(|inner| call(arbiter, *inner, seen));
        verdict.unwrap_or_else(|| panic::resume_unwind(Box::new(())))
    };
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        arbiter.dispatch(script.len(), callback)
    }));
    assert!(outcome.err().is_none_or(|cause| cause.is::<()>()));
}

fn calls(most: usize) -> impl Strategy<Value = Vec<Call>> {
    let call = (0..12, 0..GROUPS, 0..1000u32).prop_map(|(kind, group, number)| match kind {
        0 => Call::Purge(group),
        1 => Call::Pop(group),
        2..6 => Call::Schedule(group),
        _ => Call::Push(group, number),
    });
    vec(call, 0..=most)
}

fn script() -> impl Strategy<Value = Vec<Turn>> {
    use Verdict::*;
    let verdicts = [
        Remove, Remove, Remove, NextGroup, NextGroup, Deschedule, Reschedule, Stop,
    ];
    let endings: Vec<_> = verdicts.map(Some).into_iter().chain([None]).collect();
    vec((calls(2), select(endings)), 0..8)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn arbiter_matches_model(rounds in vec((calls(8), script()), 1..12)) {
        let (arbiter, mut model) = (Arbiter::default(), Model::default());
        arbiter.reserve(GROUPS - 1);
        let purge_all = ((0..GROUPS).map(Call::Purge).collect(), Vec::new());
        for (calls, script) in rounds.into_iter().chain([purge_all]) {
            let (mut seen, mut expected) = (Seen::new(), Seen::new());
            for outer in calls {
                call(&arbiter, outer, &mut seen);
                model.call(outer, &mut expected);
            }
            dispatch(&arbiter, &script, &mut seen);
            model.dispatch(&script, &mut expected);
            prop_assert_eq!(seen, expected);
            prop_assert_eq!(arbiter.first_group(), model.turns.front().copied());
            prop_assert_eq!(arbiter.is_idle(), model.turns.is_empty());
        }
    }

    #[test]
    fn rota_matches_model(steps in vec((0..5, 0..6u32), 0..80)) {
        let (mut round_robin, mut model) = (RoundRobin::default(), VecDeque::new());
        for (kind, index) in steps {
            match kind {
                0 => prop_assert_eq!(round_robin.pop_front(), model.pop_front()),
                1 => {
                    round_robin.remove(index);
                    model.retain(|other| *other != index);
                }
                2 => {
                    round_robin.push_front(index);
                    model.retain(|other| *other != index);
                    model.push_front(index);
                }
                _ => {
                    round_robin.push_back(index);
                    model.extend((!model.contains(&index)).then_some(index));
                }
            }
            prop_assert_eq!((round_robin.front(), round_robin.is_empty()), (model.front().copied(), model.is_empty()));
            prop_assert!((0..8).all(|index| round_robin.contains(index) == model.contains(&index)));
        }
        prop_assert!(std::iter::from_fn(|| round_robin.pop_front()).eq(model));
    }
}

#[test]
fn a_long_queue_is_dropped_without_recursion() {
    let (arbiter, last) = (Arbiter::default(), Node::new(0));
    arbiter.reserve(0);
    (0..200_000).for_each(|number| arbiter.push(0, Node::new(number)));
    arbiter.push(0, last.clone());
    drop(arbiter);
    assert_eq!(Rc::strong_count(&last.0), 1);
}
