mod contract;
mod file;
