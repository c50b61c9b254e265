//! Runs `app_lat` or `app_bw` once between two pinned processes, and prints messages per second.
//!
//! COUNT is that of round trips, or of a stream's messages. With LIBUCP, the loops run on that UCX.

use std::{env, net::Ipv4Addr, process::Command};

use ucrux_bench::{
    Failure, Result, choose_cpus,
    perf::{self, Params, Server, Test},
    pin,
};

const USAGE: &str = "usage: messages lat|bw SIZE COUNT [LIBUCP]";
/// Tells the second process that it is the client, and where the server is.
const PORT_VARIABLE: &str = "MESSAGES_SERVER_PORT";
const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;

fn parse(arguments: &[String]) -> Option<Params> {
    let ([pattern, size, count] | [pattern, size, count, _]) = arguments else {
        return None;
    };
    let (size, count) = (size.parse().ok()?, count.parse::<u64>().ok()?);
    let test = Test::named(&format!("app_{pattern}")).ok()?;
    let mut params = Params::default();
    params.test = test.name.into();
    params.sizes = vec![size];
    params.iterations = match pattern.as_str() {
        "lat" => count.max(1),
        _ => (count / test.messages_per_iteration(size)).max(1),
    };
    params.warmup = params.iterations / 5 + 2;
    params.libucp = arguments.get(3).map(Into::into);
    Some(params)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let params = parse(&arguments).ok_or_else(|| Failure::usage(USAGE))?;
    params.validate()?;
    let (context, [server_cpu, client_cpu]) = (ucrux::builder().build()?, choose_cpus()?);

    if let Some(port) = env::var(PORT_VARIABLE).ok().and_then(|it| it.parse().ok()) {
        pin(&[client_cpu])?;
        return perf::run_client(
            &context,
            &params,
            (&HOST.to_string(), port),
            &mut |report| {
                if report.is_final {
                    println!("{:.0}", report.overall.rate);
                }
                Ok(())
            },
        );
    }

    let server = Server::listen(Some((HOST, 0).into()), 0)?;
    let port = server.address()?.port().to_string();
    let failed = |error| Failure::os("run the client", error);
    let mut client = Command::new(env::current_exe().map_err(failed)?);
    let mut client = (client.args(&arguments).env(PORT_VARIABLE, port).spawn()).map_err(failed)?;
    let served = pin(&[server_cpu]).and_then(|()| {
        server.serve(&context, |asked| {
            asked.libucp.clone_from(&params.libucp);
            Ok(())
        })
    });
    match client.wait().map_err(failed)?.success() {
        true => served,
        false => served.and(Err(Failure::new("the client failed"))),
    }
}
