//! `ucp_config_t`: settings from UCX's files, the environment and the program.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env,
    ffi::{OsString, c_uint},
    path::{Path, PathBuf},
};

use ucrux::{
    config::{self, Bytes, Value},
    transports::{CudaCopy, CudaIpc},
    ucp::SetupError,
    uct,
};
use ucrux_ucs::logging;

use crate::{
    abi::{UCS_CONFIG_PRINT_CONFIG, UCS_CONFIG_PRINT_HEADER},
    c::{self, Closing, File, Out, Text},
    status::{Result, Status, invalid, status_of},
};

const FILE_NAME: &str = "ucx.conf";

#[derive(Clone)]
pub(crate) struct Config {
    /// Weakest first.
    files: Vec<PathBuf>,
    environment: Vec<(OsString, OsString)>,
    /// By variable. They beat the environment's `UCX_` variables, and not its `UCRUX_` ones.
    changes: RefCell<BTreeMap<String, String>>,
}

impl Config {
    /// With a `prefix` such as `MPI`, `MPI_UCX_TLS` beats `UCX_TLS`.
    pub(crate) fn read(prefix: Option<&str>, file: Option<&str>) -> Result<Self> {
        // A relative directory would let the working directory configure the process.
        let directories = ["HOME", "UCX_CONFIG_DIR"]
            .into_iter()
            .filter_map(env::var_os);
        let directories = directories.map(PathBuf::from).filter(|it| it.is_absolute());
        let usual = [Path::new("/etc/ucx").into()]
            .into_iter()
            .chain(directories);
        let files = (usual.map(|it| it.join(FILE_NAME))).chain(file.map(PathBuf::from));

        let prefix = prefix.map(|it| format!("{it}_"));
        let prefixed = env::vars_os().filter_map(|(variable, value)| {
            let rest = variable.to_str()?.strip_prefix(prefix.as_ref()?)?;
            rest.starts_with("UCX_").then(|| (rest.into(), value))
        });
        let config = Self {
            files: files.filter(|it| it.is_file()).collect(),
            environment: env::vars_os().chain(prefixed).collect(),
            changes: RefCell::default(),
        };
        let settings = config.settings();
        // The log must be there to say what is wrong, even if that is its own setting.
        let started = settings.and_then(|it| logging::init(&it));
        if started.is_err() {
            logging::init(&config::Config::default())?;
        }
        started?;
        Ok(config)
    }

    fn settings(&self) -> std::result::Result<config::Config, SetupError> {
        let changes = self.changes.borrow();
        let changes = (changes.iter()).map(|(variable, value)| (variable.into(), value.into()));
        let mut config =
            config::Config::from_vars(self.environment.iter().cloned().chain(changes))?;
        for file in &self.files {
            config.read_ucx_file(file)?;
        }
        Ok(config)
    }

    pub(crate) fn transports(&self) -> Result<uct::Context> {
        // Starting CUDA for a program that does not use it would cost threads, and break it in children.
        let builder =
            (ucrux::builder().transport(CudaCopy::on_demand())).transport(CudaIpc::on_demand());
        Ok(builder.config(self.settings()?).build()?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, out: Out<&Config>) -> Status {
    status_of(|| {
        let config = Config::read(prefix.get().as_deref(), file.get().as_deref())?;
        out.write(c::give(config));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(config: Closing<Config>) {
    config.take();
}

/// Most of UCX's names mean nothing here, and programs give up if one is refused.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: &Config, name: Text, value: Text) -> Status {
    status_of(|| {
        let (Some(name), Some(value)) = (name.get(), value.get()) else {
            return Err(invalid("ucp_config_modify needs a name and a value"));
        };
        // It has no effect here, but ucxx counts on this check.
        if name == "SEG_SIZE" && Bytes::parse(&value).is_none() {
            return Err(invalid(format_args!(
                "SEG_SIZE is {value:?}; give a size, such as 8k"
            )));
        }
        let mut changed = config.clone();
        (changed.changes.get_mut()).insert(format!("UCX_{name}"), value.into());
        changed.transports()?;
        config.changes.swap(&changed.changes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: &Config, to: File, title: Text, flags: c_uint) {
    if flags & UCS_CONFIG_PRINT_HEADER != 0 {
        let title = title.get().unwrap_or_default();
        to.print_line(format_args!("#\n# {}\n#", title.escape_debug()));
    }
    if flags & UCS_CONFIG_PRINT_CONFIG != 0
        && let Ok(transports) = config.transports()
    {
        // Programs expect to find again what was set, even if it means nothing here.
        let of_ucx = |(variable, value): &(OsString, OsString)| {
            let variable = variable.to_str().filter(|it| it.starts_with("UCX_"))?;
            Some((variable.into(), value.to_string_lossy().into()))
        };
        let mut values: BTreeMap<String, String> =
            config.environment.iter().filter_map(of_ucx).collect();
        values.extend(config.changes.borrow().clone());
        let entries = transports.config().describe(transports.settings()).entries;
        values.extend((entries.into_iter()).map(|it| (format!("UCX_{}", it.name), it.value)));
        for (variable, value) in values {
            to.print_line(
                format_args!("{variable}={value}")
                    .to_string()
                    .escape_debug(),
            );
        }
    }
}
