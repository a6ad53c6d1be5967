//! Gives the replicas of a parameter one gradient, so that neither they nor their optimizer state drift.

use std::collections::{HashMap, HashSet};

use cantus_autograd::LeafId;

use super::entry::Entry;
use crate::parallel::{are_comparable, is_same};
use crate::tensor::require;
use crate::{Gradients, Param, Result, Tensor};

static UNLIKE: &str = "the replicas of a parameter have different gradients; take them from \
                       `DataParallel::backward`, and edit them alike";

/// The gradient of each entry that takes this step: those that are `updated`, and their replicas.
///
/// A replica without a gradient gets that of another. One whose own differs fails the step.
pub(super) fn gradient_of_each(
    entries: &[Entry],
    updated: &HashSet<LeafId>,
    gradients: &Gradients,
) -> Result<HashMap<LeafId, Tensor>> {
    let params = || entries.iter().map(|entry| &entry.param);
    let mut leaders = HashMap::<_, &Param>::new();
    for param in params().filter(|param| updated.contains(&param.id())) {
        gradients.check_whole(param)?;
        leaders.entry(param.origin()).or_insert(param);
    }
    let gradient = |param: &Param, leader: &Param| {
        if param.id() == leader.id() || gradients.is_shared(param.id()) {
            return Ok(gradients.wrt(param));
        }
        let common = gradients.wrt(leader).to(&param.device());
        match gradients.get(param) {
            Some(own) if are_comparable(param, leader) => {
                require(own, &is_same(own, &common), &UNLIKE)
            }
            _ => Ok(common),
        }
    };
    let stepping = params().filter_map(|param| Some((param, *leaders.get(&param.origin())?)));
    stepping.map(|(param, leader)| Ok((param.id(), gradient(param, leader)?))).collect()
}
