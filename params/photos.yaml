name: photos
