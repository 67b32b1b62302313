# Sourced in a folder for scratch files. It defines `apt_14`, which is apt-get on Debian 14's packages
# and sources, as if none were installed. It changes none of apt's own lists.
release=$(. /etc/os-release && echo "$VERSION_CODENAME")
# The mirror that this machine's own release comes from.
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" |
    sort --unique | grep --max-count 1 '/debian/$')
keys=/usr/share/keyrings/debian-archive-keyring.gpg
mkdir -p lists/partial archives/partial
touch status

apt_14() {
    apt-get -qq -o "APT::Sandbox::User=$(id --user --name)" \
        -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- \
        -o "Dir::State::Lists=$PWD/lists" -o "Dir::State::Status=$PWD/status" -o "Dir::Cache=$PWD" "$@"
}

# Fetches the list of one kind: `deb` or `deb-src`.
apt_14_list() {
    echo "$1 [signed-by=$keys] $mirror forky main" >sources.list
    apt_14 update
}
