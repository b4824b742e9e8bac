//! What the two cores can do with no library in the way.

use crate::measure::bare::{self, Bare, Method};
use crate::measure::buffer::Buffers;
use crate::measure::team::Team;
use crate::measure::turns;
use crate::measure::work::Work;
use crate::options::Options;
use crate::report::table::{Plan, Table};

const METHODS: [(Method, &str); 3] =
    [(Method::TwoCopies, "two copies"), (Method::CmaPull, "CMA, one core"), (Method::CmaBoth, "CMA, both cores")];

pub fn run(options: &Options) -> Table {
    let method = "Bare loops with no matching, completions or acknowledgements. The plots show the best of the three.";
    let mut table = Table::new("hardware", method, METHODS.map(|(_, label)| label)).without_peers();
    for work in Work::sweep() {
        table.add(options, Plan::timing(work, None), || {
            let lanes = METHODS.iter().map(|_| bare::lanes()).collect::<Result<Vec<_>, _>>()?;
            Team::pair(options.cores()).run(|member| {
                let buffers = Buffers::new(work.size)?;
                let open = |(&(method, _), lanes)| Bare::open(member, method, work, &buffers, lanes);
                let mut contenders = METHODS.iter().zip(&lanes).map(open).collect::<Result<Vec<_>, _>>()?;
                turns::within(member, &mut contenders, options.budget(60))
            })
        });
    }
    table
}
