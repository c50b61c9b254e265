//! The adapter as a verbs program sees it.

#![allow(unsafe_code)]

mod connected;
mod direct;
mod dynamic;
mod host;
mod ports;
mod processes;
mod rules;
mod streams;
mod unmapped;
mod windows;
